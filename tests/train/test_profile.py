import json

import pytest

from megadeep.monitor.time_shares import DATA_WAIT, STEP, time_shares
from tests.runs import FEW_PASSES, events, layout, train


def span(name, start, duration, cat="cpu_op"):
    return {"ph": "X", "name": name, "ts": 1e6 * start, "dur": 1e6 * duration, "cat": cat}


def test_overlaps_count_once_and_only_inside_the_step():
    trace = [span(STEP, 10, 10, "user_annotation"), span("aten::mm", 9, 3), span("aten::mm", 13.5, 0.2)]
    trace += [span("_CpuAttention", 13, 1), span("gloo:all_reduce", 11, 4), span("aten::add", 16, 1)]
    found = {part: seconds for part, seconds in time_shares(trace).items() if seconds}
    assert found == pytest.approx({"attention": 1, "GEMMs": 2, "communication": 2, "other": 5})


def test_with_gpu_kernels_the_hosts_operators_do_not_count():
    trace = [span(STEP, 0, 10, "user_annotation"), span(DATA_WAIT, 0, 1), span("aten::mm", 1, 8)]
    trace += [span("sm90_xmma_gemm_bf16", 2, 3, "kernel"), span("ncclDevKernel_SendRecv", 4, 3, "kernel")]
    found = {part: seconds for part, seconds in time_shares(trace).items() if seconds}
    assert found == pytest.approx({"GEMMs": 3, "data wait": 1, "pipeline wait": 2, "other": 4})


def test_a_traced_step_is_divided_on_every_rank(tmp_path):
    run = train(tmp_path, layout(2, 2), FEW_PASSES, {"train.steps": 3, "train.profile": [2]})
    (event,) = events(tmp_path, "profile")
    assert (event["step"], len(event["seconds"]), "pipeline wait" in run.output) == (2, 4, True)
    assert all(seconds > 0 for shares in event["seconds"] for seconds in shares.values())
    assert json.loads((tmp_path / "profile/step-2-rank-3.json").read_text())["traceEvents"]
