import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from megadeep.report.logs import SIGNALS, read_run, thinned
from tests.commands import call
from tests.runs import train


def write_run(folder, steps=30, layers=3, every=10):
    folder.mkdir()
    metrics = [{"step": step, "loss": 5 / step, "grad_norm": 1, "lr": 0.1} for step in range(1, steps + 1)]
    signals = [
        {"step": step, "stack": "decoder", "layer": layer, **dict.fromkeys(SIGNALS, 1000 * step + layer)}
        for step in range(every, steps + 1, every)
        for layer in range(layers)
    ]
    events = [{"event": "spike", "step": 7, "signal": "<i>loss</i>"}]
    for name, records in (("metrics", metrics), ("layers", signals), ("events", events)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.mark.parametrize("seed", range(10))
def test_thinning_keeps_the_ends_and_every_spike(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=random.integers(4001, 300_000))
    spikes = np.arange(random.integers(500), len(values), 1000)
    values[spikes] = 50
    steps, kept = thinned(np.arange(len(values), dtype=float), values)
    assert len(steps) <= 4002 and {0, len(values) - 1, *spikes} <= set(steps)
    assert (values[steps.astype(int)] == kept).all()


@pytest.mark.parametrize(("steps", "columns"), [(30, 30), (3000, 400)])
def test_a_heat_map_holds_whole_steps_from_first_to_last(tmp_path, steps, columns):
    found = read_run(write_run(tmp_path / "run", steps, every=1)).layers["decoder"]
    assert (len(found.steps), found.steps[0], found.steps[-1] >= steps - 2) == (columns, 1, True)
    assert (found.signals["branch_ratio"] == 1000 * np.array(found.steps) + np.arange(3)[:, None]).all()


def test_a_run_that_is_being_written_reads_up_to_its_last_whole_line(tmp_path):
    folder = write_run(tmp_path / "run")
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    logs = read_run(folder)
    assert (logs.last_step, logs.layers["decoder"].steps, logs.events) == (29, [10, 20], [])


def test_logs_that_an_editor_saved_read_the_same(tmp_path):
    folder = write_run(tmp_path / "run")
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    logs = read_run(folder)
    assert (logs.last_step, logs.layers["decoder"].steps, len(logs.events)) == (30, [10, 20, 30], 1)


@pytest.mark.parametrize("name", ["metrics", "layers", "events"])
def test_a_damaged_line_is_named(capsys, tmp_path, name):
    file = write_run(tmp_path / "run") / f"{name}.jsonl"
    file.write_text(file.read_text().replace("\n", "\nnonsense\n", 1))
    status, _, err = call(capsys, "report", file.parent, "--out", tmp_path / "page.html")
    assert (status, f"{file}, line 2" in err, (tmp_path / "page.html").exists()) == (2, True, False)


def test_it_replaces_only_a_report(capsys, tmp_path):
    folder, page = write_run(tmp_path / "run"), tmp_path / "page.html"
    assert [call(capsys, "report", folder, "--out", page)[0] for _ in range(2)] == [0, 0]
    before = (folder / "metrics.jsonl").read_bytes()
    assert call(capsys, "report", folder, "--out", folder / "metrics.jsonl")[0] == 2
    assert call(capsys, "report", tmp_path, "--out", page)[0] == 2
    assert (folder / "metrics.jsonl").read_bytes() == before


def drawn(tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--virtual-time-budget=5000", (tmp_path / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.partition("<h1>")[2]


@pytest.mark.slow
def test_a_browser_draws_it_offline_and_shows_names_as_text(capsys, tmp_path):
    name = "<b>bold & <script>document.title=1"
    train(tmp_path / "real")
    folders = tmp_path / "real", write_run(tmp_path / name)
    assert call(capsys, "report", *folders, "--out", tmp_path / "page.html")[0] == 0
    shown = drawn(tmp_path)
    text = html.escape(name, quote=False)
    assert (shown.count('<g class="hm">'), f"<h2>{text}</h2>" in shown, f">{text}</text>" in shown) == (
        8,
        1,
        1,
    )
    assert "<i>loss" not in shown


CHOOSING = """<script>addEventListener("load", async () => {
  document.querySelectorAll("#controls select").forEach(select => select.selectedIndex = 1);
  document.getElementById("controls").onchange();
  const drawn = document.getElementById("curves").data.map(({x, y, mode}) => ({x, y, mode}));
  document.body.append("DRAWN" + JSON.stringify(drawn) + "DRAWN".toLowerCase());
})</script>"""


@pytest.mark.slow
def test_the_controls_change_the_axis_and_smooth_and_phases_and_settings_show(capsys, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name * 900)
    shape = {"model.layers": 1, "data.train": [tmp_path / "a.txt", tmp_path / "b.txt"], "train.steps": 12}
    ramped = train(
        tmp_path / "ramp", shape, {"phases": [{"after_step": 4, "set": {"train.global_batch": 24}}]}
    )
    plain = train(tmp_path / "plain", shape, {"optimizer.lr": 0.001})
    call(capsys, "report", ramped.folder, plain.folder, "--out", page := tmp_path / "page.html")
    page.write_text(page.read_text() + CHOOSING)
    shown = drawn(tmp_path)
    traces, losses = json.loads(shown.rpartition("DRAWN")[2].partition("drawn")[0]), ramped.column("loss")
    assert traces[0]["x"] == ramped.column("tokens")
    assert traces[0]["y"] == pytest.approx([np.mean(losses[max(0, n - 9) : n + 1]) for n in range(12)])
    assert [each["x"][0] for each in traces if each["mode"] == "text"] == [4 * 12 * 16] * 7
    assert (shown.count(">tokens</text>"), ">validation loss: b</text>" in shown) == (7, True)
    settings = shown.partition("Settings that differ")[2].partition("</table>")[0]
    assert re.findall("<tr><td>(.*?)<", settings) == ["train.global_batch", "optimizer.lr"]
    assert "12\nafter step 4: 24" in settings
