"""launch/gpu-check.sh, rehearsed on the stand-in so that no GPU minute is lost to a typo."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import install, layouts, long_context, mixture, switches
from benchmarks.gpu_check.host import Host
from benchmarks.gpu_check.layouts import LAYOUTS, fitting
from benchmarks.gpu_check.part import Options, Part
from benchmarks.gpu_check.sizes import FULL
from benchmarks.gpu_check.speed import ENDLESS, ONE_GPU
from benchmarks.gpu_check.summary import STANDIN_LABEL
from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.model.cuts import idle_parameters
from megadeep.model.spec import ModelSpec
from megadeep.plan.gpu_file import find_gpu
from megadeep.plan.parameters import parameter_count
from megadeep.runtime.attention import context_splits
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
    # narrow is deep-1b's code, and the others have tests of their own.
    apart = "install", "narrow", "mixture", "long-context", "rates", "fp8-zero"
    chosen = [name for name in check.PARTS if name not in apart]
    options = "--small", "--seconds=1500"
    status, out, err = run(*REHEARSAL, tmp_path, *chosen, *options, env={"STANDIN_GPUS": "1"}, timeout=1600)
    assert status == 0, out + err
    parts = parts_in(tmp_path)
    assert {name: part["status"] for name, part in parts.items()} == dict.fromkeys(chosen, "passed")
    assert {"megadeep: MFU, %", "compiled PyTorch: tokens/s"} <= parts["deep-1b"]["figures"].keys()
    assert parts["switches"]["figures"]["cuda-graphs: on / off"] > 0
    figures = parts["losses"]["figures"]
    assert (figures["kernels"], figures["attention"]) == ("native", "cuDNN (causal); self-check passed")
    assert STANDIN_LABEL in out and STANDIN_LABEL in (tmp_path / "summary.md").read_text()


def test_the_full_sizes_name_valid_runs_and_existing_tests(tmp_path):
    """The rehearsal runs only the shrunk ones."""
    part = Part(Options(HOST, FULL, "builtin:python-docs", None, Path(sys.executable)), tmp_path, tmp_path, 0)
    runs = [(config, shape | ONE_GPU | ENDLESS) for config, shape in (FULL.large, FULL.narrow, FULL.profiled)]
    runs += [(PUBLISHED, FULL.compared | FULL.split | layout) for layout in LAYOUTS.values()]
    checked = [checked_inputs(load_config(name, part.overrides("run", run)), None)[0] for name, run in runs]
    assert [layout.ranks for layout in checked] == [1, 1, 1, 2, 2, 2, 8, 4, 2]
    family_test = f"tests/gpu/test_layouts.py::{test_layouts.test_one_gpu_matches_the_cpu.__name__}"
    assert FULL.test_arguments[1:] == [[f"{family_test}[{name}]"] for name in test_layouts.FAMILIES]


@pytest.mark.slow
@standin_only
def test_the_mixture_part_uses_an_expert_axis_on_two_gpus(tmp_path):
    options = "mixture", "--small", "--seconds=600"
    status, out, err = run(*REHEARSAL, tmp_path, *options, env={"STANDIN_GPUS": "2"}, timeout=700)
    assert status == 0, out + err
    figures = parts_in(tmp_path)["mixture"]["figures"]
    assert figures["expert-2: largest relative difference from the CPU's loss"] < 1e-4
    assert figures["mixture / dense: step time"] > 0 < figures["mixture-expert-2 / dense: step time"]
    assert figures["expert-2-pipeline-2"] == "needs 4 GPUs"


def test_a_mixture_that_does_not_fit_is_checked_but_not_timed(tmp_path, monkeypatch):
    done = []
    for name in ("run_tests", "compare_layouts", "timed_steps"):
        monkeypatch.setattr(mixture, name, lambda *arguments, name=name: done.append(name))
    assert check.outcome(mixture.mixture, part := part_in(tmp_path)) == ("passed", "")
    assert done == ["run_tests", "compare_layouts"] and "does not fit" in part.figures["speed"]


def test_the_mixture_part_names_valid_runs_of_one_active_size(tmp_path):
    part = part_in(tmp_path)

    def checked(name, settings):
        layout, data = checked_inputs(config := load_config(name, part.overrides("run", settings)), None)
        spec = ModelSpec(config.model, data.vocabulary, config.data.seq_len)
        return (
            layout,
            parameter_count(spec) - idle_parameters(spec),
            config.train.global_batch // layout.ranks,
        )

    shared = FULL.compared | FULL.split | mixture.COMPARED
    compared = [checked(PUBLISHED, shared | layout)[0] for layout in mixture.LAYOUTS.values()]
    assert [(layout.ranks, layout.expert) for layout in compared] == [(1, 1), (2, 2), (4, 2), (8, 2)]
    timed = (checked(FULL.mixture.config, settings) for settings in mixture.timed_runs(FULL, 6).values())
    found, active, sequences = zip(*timed, strict=True)
    assert [layout.expert for layout in found] == [1, 1, 4] and len(set(sequences)) == 1
    assert active[0] < active[1] == active[2] < 1.01 * active[0]  # the routers


@pytest.mark.slow
@standin_only
def test_the_long_context_part_tries_each_transport_on_two_gpus(tmp_path):
    options = "long-context", "--small", "--seconds=600"
    status, out, err = run(*REHEARSAL, tmp_path, *options, env={"STANDIN_GPUS": "2"}, timeout=700)
    assert status == 0, out + err
    figures = parts_in(tmp_path)["long-context"]["figures"]
    assert figures["a window"] == figures["partial queries"] == "FlashAttention matches float64"
    assert figures["512 tokens, window 12: GB"] > 2 * figures["128 tokens, window 12: GB"] > 0
    timed = "one of 32 context ranks, with lanes", "head, 512 tokens × 64 ids", "512 tokens, full"
    assert all(figures[f"{name}: ms"] > 0 for name in timed)
    for transport in ("heads", "keys", "window"):
        assert figures[f"{transport}, 64 tokens on 2 GPUs: speed-up over one"] > 0
    assert figures["attention"].endswith("context transport: keys in full layers, window in windowed layers")


def test_the_long_context_part_names_a_valid_run_and_the_parts_fit_ten_minutes(tmp_path):
    settings = FULL.compared | FULL.split | long_context.COMPARED | long_context.LAYOUTS["context-2"]
    config = load_config(PUBLISHED, part_in(tmp_path).overrides("run", settings))
    assert checked_inputs(config, None)[0].ranks == layouts.ranks_of(settings) == 2
    assert [split.transport for split in context_splits(config)] == ["keys", "window"]
    assert check.SECONDS < 600


def test_each_switch_names_two_valid_runs_that_differ(tmp_path):
    part = part_in(tmp_path)
    chosen = switches.switches_of(FULL).values()
    assert len(chosen) == FULL.most_switches
    for switch in (*chosen, *switches.fp8_and_zero_of(FULL).values()):
        runs = (switches.settings_of(switch, on) for on in (False, True))
        off, on = (load_config(switch.model.config, part.overrides("run", run)) for run in runs)
        assert off != on or switch.off_variables
        assert [checked_inputs(config, None)[0].ranks for config in (off, on)] == [switch.gpus] * 2


@pytest.mark.slow
@standin_only
def test_the_rates_part_writes_a_file_that_plan_takes(tmp_path):
    options = "rates", "--small", "--seconds=600"
    status, out, err = run(*REHEARSAL, tmp_path, *options, env={"STANDIN_GPUS": "2"}, timeout=700)
    assert status == 0, out + err
    gpu, figures = find_gpu(str(tmp_path)), parts_in(tmp_path)["rates"]["figures"]
    assert (gpu.name, gpu.memory, gpu.best.per_node) == ("NVIDIA H100 (stand-in)", 8 << 30, 2)
    assert (gpu.best.peak, gpu.best.fp8_gemm) == (989e12, 1e12 * figures["fp8_gemm_tflops"])
    assert gpu.best.node_link == 1e9 * figures["node_link_gb_per_second"]


@pytest.mark.parametrize(
    ("host", "skipped"),
    [
        (HOST._replace(gpus=2, architecture="10.0"), {}),
        (HOST._replace(architecture="8.9"), {"zero-3": "needs 2 GPUs"}),
        (HOST._replace(gpus=8, architecture="8.6"), {"fp8": "needs sm_89 or newer"}),
    ],
)
def test_fp8_stage_3_and_offload_are_timed_or_skipped_aloud(tmp_path, monkeypatch, host, skipped):
    """The runs are played by their logs: a feature doubles the speed and halves the memory."""
    part, features = (
        part_in(tmp_path),
        {"train.precision": "fp8", "parallel.zero": 3, "parallel.offload": True},
    )
    part.options = part.options._replace(host=host)

    def train(run, settings, config, environment):
        (part.scratch / run).mkdir()
        (part.scratch / run / "events.jsonl").touch()
        return SimpleNamespace(name=run, gain=1 + len(settings.items() & features.items()))

    monkeypatch.setattr(part, "train", train)
    logs = lambda part, job: [{"tokens_per_second": 50 * job.gain, "peak_memory": 8e9 / job.gain}]  # noqa: E731
    monkeypatch.setattr(switches, "timed_steps", logs)
    assert check.outcome(switches.fp8_and_zero, part) == ("passed", "")
    assert {key: value for key, value in part.figures.items() if ":" not in key} == skipped
    for name in {"fp8", "zero-3", "offload"} - skipped.keys():
        assert (part.figures[f"{name}: on / off"], part.figures[f"{name} on: peak memory, GB"]) == (2, 4)


def part_in(folder, bundle=None, python=Path(sys.executable)):
    (folder / "scratch").mkdir()
    return Part(
        Options(HOST, FULL, "builtin:python-docs", bundle, python),
        folder,
        folder / "scratch",
        time.monotonic() + 60,
    )


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8])
def test_every_host_runs_the_default_schedule_in_bf16(gpus):
    chosen = [LAYOUTS[name] for name in fitting(gpus)[: FULL.most_layouts]]
    usual = {"parallel.pipeline": 2, "train.precision": "bf16"}
    assert any(usual.items() <= each.items() and "parallel.schedule" not in each for each in chosen)


@pytest.mark.parametrize(("broken", "status"), [("nccl_trial", "skipped"), ("megadeep", "failed")])
def test_on_one_gpu_only_a_failure_of_nccl_itself_skips_the_layouts(tmp_path, broken, status):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$RANK $2" in 1*{broken}) echo crashed >&2; exit 3;; esac\n')
    python.chmod(0o755)
    found, reason = check.outcome(layouts.layouts, part_in(tmp_path, python=python))
    assert found == status and reason.endswith("status 3: crashed")


@pytest.mark.parametrize(
    ("extension", "missing", "reason"),
    [
        ("venv/lib/native.so", {}, ""),
        ("venv/lib/native.so", {"cuda": "nvcc failed"}, "not built: nvcc failed"),
        ("checkout/native.so", {}, "checkout/native.so is loaded in place of"),
        (None, {"extension": "no compiler"}, "no compiler"),
    ],
)
def test_only_its_own_build_with_cuda_is_accepted_and_kept(tmp_path, monkeypatch, extension, missing, reason):
    (tmp_path / "venv").mkdir()
    (tmp_path / "requirements.txt").touch()
    part = part_in(tmp_path, tmp_path, tmp_path / "venv/bin/python")
    build = {"extension": extension and str(tmp_path / extension), "missing": missing}
    monkeypatch.setattr(install, "_build", lambda *arguments: None)
    monkeypatch.setattr(part, "run", lambda *arguments: json.dumps(build))
    status, said = check.outcome(install.install, part)
    assert status == ("failed" if reason else "passed") and reason in said
    assert (tmp_path / "venv/installed").exists() == (not reason)


def test_jobs_do_not_inherit_a_launchers_variables(tmp_path, monkeypatch):
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "SLURM_STEP_NUM_TASKS", "NCCL_DEBUG"]
    for name in names:
        monkeypatch.setenv(name, "1")
    seen = part_in(tmp_path).run("job", "-c", "import os; print(*os.environ)").split()
    assert [name for name in names if name in seen] == ["NCCL_DEBUG"]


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
