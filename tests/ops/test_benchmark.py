import io
import json
import runpy
import sys
import threading
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from benchmarks import elementwise
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/fused_op.py"))


@pytest.fixture
def run(monkeypatch, capsys):
    def run_benchmark(*options):
        quick = ["--device=cpu", "--shapes=8x16", "--samples=1", "--no-compile", "--json"]
        monkeypatch.setattr("sys.argv", ["fused_op.py", *quick, *options])
        with torch.random.fork_rng():
            BENCHMARK["main"]()
        return json.loads(capsys.readouterr().out)

    return run_benchmark


@pytest.mark.parametrize("rule", ["residual", "skip"])
def test_it_times_every_contender(rule, run):
    plain, training = run(f"--rule={rule}")["timings"]
    assert list(plain["seconds"]) == ["fused", "eager", "copy", "clone"]
    assert list(training["seconds"]) == ["fused", "eager", "eager F.dropout", "copy", "clone"]


def test_it_refuses_to_time_a_wrong_result(run, monkeypatch):
    monkeypatch.setitem(BENCHMARK["FUSED_OPS"], "residual", BENCHMARK["FUSED_OPS"]["skip"])
    with pytest.raises(SystemExit, match="fused is off"):
        run()


def _time_the_other_kernels(world, device):
    sys.argv = ["elementwise", f"--device={device}", "--tokens=16", "--heads=2", "--ids=40", "--samples=1"]
    sys.argv += ["--no-compile", "--json"]
    with redirect_stdout(io.StringIO()) as out:
        elementwise.main()
    return {kernel: list(seconds) for kernel, seconds in json.loads(out.getvalue())["seconds"].items()}


def test_the_other_kernels_are_timed_on_and_off():
    on_and_off = {kernel: ["fused", "torch"] for kernel in ["swiglu", "gelu", "rotary", "cross-entropy"]}
    found = on_ranks(1, _time_the_other_kernels, "cuda", device="cuda")
    assert found == [on_and_off | {"documents": ["fused", "mask"]}]


def _runs_backward_itself(world):
    x, threads = torch.ones(1, device="cuda", requires_grad=True), set()
    x.register_hook(lambda grad: threads.add(threading.current_thread()))
    BENCHMARK["seconds_per_call"](lambda: torch.autograd.grad(2 * x, x), 1, x.device)
    return threads == {threading.current_thread()}


def test_a_timed_pass_leaves_no_work_to_a_thread_that_could_abort_the_exit():
    assert on_ranks(1, _runs_backward_itself, device="cuda") == [True]


def test_another_kernel_that_is_wrong_is_not_timed(monkeypatch):
    monkeypatch.setattr(elementwise, "rotate", lambda qkv, heads, rotation: qkv)
    sizes = Namespace(device=torch.device("cpu"), tokens=16, heads=2, no_compile=True)
    with pytest.raises(SystemExit, match="rotary differs from torch"):
        elementwise.checked_seconds("rotary", sizes)
