"""launch/gpu-check.sh, rehearsed on the stand-in so that no GPU minute is lost to a typo."""

import json
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check.host import Host
from benchmarks.gpu_check.layouts import LAYOUTS
from benchmarks.gpu_check.part import Options, Part
from benchmarks.gpu_check.sizes import FULL
from benchmarks.gpu_check.speed import ENDLESS, ONE_GPU
from benchmarks.gpu_check.summary import STANDIN_LABEL
from megadeep.config.loading import load_config
from megadeep.train.inputs import checked_inputs
from tests.commands import run
from tests.gpu import test_layouts
from tests.gpu.support import standin_only

ROOT = Path(__file__).parents[2]
HOST = Host("a GPU", 1, "9.0", 1, "2.8", "12.8")
REHEARSAL = [ROOT / "tests/standin/run.sh", ROOT / "launch/gpu-check.sh"]


def parts_in(folder):
    return json.loads((folder / "summary.json").read_text())["parts"]


@pytest.mark.slow
@standin_only
def test_every_part_passes_and_the_figures_are_labelled(tmp_path):
    chosen = [name for name in check.PARTS if name not in ("install", "narrow")]  # narrow is deep-1b's code.
    options = "--small", "--seconds=1500"
    status, out, err = run(*REHEARSAL, tmp_path, *chosen, *options, env={"STANDIN_GPUS": "1"}, timeout=1600)
    assert status == 0, out + err
    parts = parts_in(tmp_path)
    assert {name: part["status"] for name, part in parts.items()} == dict.fromkeys(chosen, "passed")
    assert {"megadeep: MFU, %", "compiled PyTorch: tokens/s"} <= parts["deep-1b"]["figures"].keys()
    assert STANDIN_LABEL in out and STANDIN_LABEL in (tmp_path / "summary.md").read_text()


def test_the_full_sizes_name_valid_runs_and_existing_tests(tmp_path):
    """The rehearsal runs only the shrunk ones."""
    part = Part(Options(HOST, FULL, "builtin:python-docs", None, Path(sys.executable)), tmp_path, tmp_path, 0)
    runs = [(config, shape | ONE_GPU | ENDLESS) for config, shape in (FULL.large, FULL.narrow, FULL.profiled)]
    runs += [("tiny", FULL.compared | FULL.split | layout) for layout in LAYOUTS.values()]
    layouts = [checked_inputs(load_config(name, part.overrides("run", run)), None)[0] for name, run in runs]
    assert [layout.ranks for layout in layouts] == [1, 1, 1, 2, 2, 2, 8, 4]
    family_test = f"tests/gpu/test_layouts.py::{test_layouts.test_one_gpu_matches_the_cpu.__name__}"
    assert FULL.test_arguments[1:] == [[f"{family_test}[{name}]"] for name in test_layouts.FAMILIES]


def test_it_starts_before_anything_is_installed():
    status, _, err = run(sys.executable, "-S", "-m", "benchmarks.gpu_check", "--help", cwd=ROOT)
    assert status == 0, err


def test_a_part_that_fails_breaks_or_hangs_does_not_stop_the_rest(tmp_path, monkeypatch):
    started = []

    def hang(part):
        part.deadline = time.monotonic()
        started.append(part.start("sleeper", "-c", "import time; time.sleep(600)"))
        part.wait(*started)

    parts = {
        "fails": lambda part: part.run("job", "-c", "raise SystemExit('no such GPU')"),
        "breaks": lambda part: {}["key"],
        "hangs": hang,
        "works": lambda part: part.figures.update(answer=part.run("job", "-c", "print(6 * 7, end='')")),
    }
    monkeypatch.setattr(check, "PARTS", {name: (function, 1) for name, function in parts.items()})
    monkeypatch.setattr(check, "find_host", lambda: HOST)
    monkeypatch.setattr(check.signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(sys, "argv", ["gpu-check", str(tmp_path)])
    assert check.main() == 1
    assert not psutil.pid_exists(started[0].process.pid)

    monkeypatch.setattr(sys, "argv", ["gpu-check", str(tmp_path), "works"])
    assert check.main() == 0
    assert [(part["status"], part["reason"], part["figures"]) for part in parts_in(tmp_path).values()] == [
        ("failed", "job ended with status 1: no such GPU", {}),
        ("failed", "the check itself failed: KeyError('key')", {}),
        ("failed", "out of time, waiting for sleeper", {}),
        ("passed", "", {"answer": "42"}),
    ]
