"""Reading a run's files, whatever state they are in."""

import json
import math

import numpy as np
import pytest

from megadeep.report.curves import thinned
from megadeep.report.logs import read_layers, read_run
from tests.commands import call
from tests.report.made_up import write_run


@pytest.mark.parametrize("seed", range(10))
def test_thinning_keeps_the_ends_and_every_spike(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=random.integers(4001, 300_000))
    spikes = np.arange(random.integers(500), len(values), 1000)
    values[spikes] = 50
    kept = thinned(values)
    assert len(kept) <= 4002 and {0, len(values) - 1, *spikes} <= set(kept)


@pytest.mark.parametrize(("steps", "columns"), [(30, 30), (3000, 400)])
def test_a_heat_map_holds_whole_steps_from_first_to_last(tmp_path, steps, columns):
    found = read_layers(write_run(tmp_path / "run", steps=steps, every=1))["decoder"]
    assert (len(found.steps), found.steps[0], found.steps[-1] >= steps - 2) == (columns, 1, True)
    assert (found.signals["branch_ratio"] == 1000 * np.array(found.steps) + np.arange(4)[:, None]).all()


def test_a_run_that_is_being_written_reads_up_to_its_last_whole_line(tmp_path):
    folder = write_run(tmp_path / "run", steps=30, every=10)
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    logs = read_run(folder)
    assert (logs.last_step, read_layers(folder)["decoder"].steps, len(logs.events)) == (29, [10, 20], 1)


def test_logs_that_an_editor_saved_read_the_same(tmp_path):
    folder = write_run(tmp_path / "run", steps=30, every=10)
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    logs = read_run(folder)
    assert (logs.last_step, read_layers(folder)["decoder"].steps, len(logs.events)) == (30, [10, 20, 30], 2)


@pytest.mark.parametrize("name", ["metrics", "layers", "events"])
@pytest.mark.parametrize("line", ["nonsense", '{"loss": 1}'])
def test_a_damaged_line_is_named(capsys, tmp_path, name, line):
    file = write_run(tmp_path / "run") / f"{name}.jsonl"
    file.write_text(file.read_text().replace("\n", f"\n{line}\n", 1))
    status, _, err = call(capsys, "report", file.parent, "--out", tmp_path / "page.html")
    assert (status, f"{file}, line 2" in err, (tmp_path / "page.html").exists()) == (2, True, False)


def test_it_replaces_only_a_report(capsys, tmp_path):
    folder, page = write_run(tmp_path / "run"), tmp_path / "page.html"
    assert [call(capsys, "report", folder, "--out", page)[0] for _ in range(2)] == [0, 0]
    before = (folder / "metrics.jsonl").read_bytes()
    assert call(capsys, "report", folder, "--out", folder / "metrics.jsonl")[0] == 2
    assert (folder / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize("odd", [{}, {"mine": "text"}, {"mine": math.inf}, {"mine": [1]}, {"mine": 10**400}])
def test_every_numeric_key_is_a_metric_whatever_else_a_callback_logs(capsys, tmp_path, odd):
    def own(step):
        line = {"mine": step, "sample": "words", "flag": True, "list": [step], "deep": {"er": step / 2}}
        return line | ({"wrong/hops-8": 0.25} if step == 10 else {}) | (odd if step == 7 else {})

    folder = write_run(tmp_path / "run", own=own)
    (found,) = json.loads(call(capsys, "report", folder, "--json")[1])
    assert found["metrics"] == {"mine": 20, "deep.er": 10, "wrong/hops-8": 0.25}
    assert len(read_run(folder).curves["mine"].steps) == 20 - bool(odd)
