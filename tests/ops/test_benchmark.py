import json
import runpy
from pathlib import Path

import pytest
import torch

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
