"""FP8 through `torch._scaled_mm`: on the host's GPUs if it has some, and otherwise on the stand-in's."""

import pytest
import torch

from megadeep.errors import RunError, UserError
from megadeep.ops import compat
from tests.fp8.support import BRIEF, gradient_gap, loss_gap
from tests.gpu.support import GPU, standin_only
from tests.ranks import on_ranks
from tests.runs import assert_same_bits, build_phase, layout, small_config, train

pytestmark = pytest.mark.slow


def _lacks_fp8(world):
    return compat.why_no_scaled_mm(torch.device("cuda", 0))


@pytest.fixture(scope="module", autouse=True)
def gpu_with_fp8():
    if on_ranks(1, _lacks_fp8, device="cuda")[0]:
        pytest.skip("needs a GPU with FP8")


def test_a_gpu_trains_as_the_cpu_emulates(tmp_path):
    modern = {"model.activation": "swiglu", "model.positions": "rope", "model.kv_heads": 2}
    run, emulated = train(tmp_path / "gpu", BRIEF, modern, GPU), train(tmp_path / "cpu", BRIEF, modern)
    assert gradient_gap(run, emulated) < 0.03 and loss_gap(run, emulated) < 5e-3
    assert "GEMMs, by torch._scaled_mm; self-check passed" in run.output


@standin_only
def test_cuda_graphs_stage_3_and_offload_read_the_copies_of_the_newest_weights(tmp_path):
    shared = BRIEF, GPU, layout(data=2), {"parallel.schedule": "zero-bubble", "train.freeze": ["*.1.ffn*"]}
    want, graphs = train(tmp_path / "eager", *shared, {"parallel.zero": 2}), {"train.cuda_graphs": True}
    for number, options in enumerate([{"parallel.zero": 2}, {"parallel.zero": 3, "parallel.offload": True}]):
        found = train(tmp_path / str(number), *shared, graphs, options)
        assert "a replay matches the eager pass" in found.output
        assert_same_bits(found.last, want.last)


@standin_only
def test_a_gpu_without_fp8_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"FP8 needs sm_89 or newer, .* A100 \(stand-in\) is sm_80"):
        train(tmp_path, BRIEF, GPU, environment={"STANDIN_GPU": "A100"})


def _build_with_a_gemm_that_forgets_the_bias(world, folder):
    compat.scaled_mm = lambda *operands, scaled_mm=compat.scaled_mm: scaled_mm(*operands[:4], None)
    build_phase(world, small_config(folder, BRIEF, GPU))


def test_a_wrong_gemm_ends_the_job_before_it_trains(tmp_path):
    with pytest.raises(RunError, match="the FP8 GEMM failed its self-check"):
        on_ranks(1, _build_with_a_gemm_that_forgets_the_bias, tmp_path, device="cuda")


def _refusals(world):
    def zeros(*shape, dtype=torch.float8_e4m3fn):
        return torch.zeros(shape, dtype=dtype, device="cuda")

    def scales(*shape):
        return zeros(*shape, dtype=torch.float32)

    fit = {"self": zeros(5, 32), "mat2": zeros(16, 32).t(), "scale_a": scales(5, 1), "scale_b": scales(1, 16)}
    fit["out_dtype"], messages = torch.bfloat16, []
    torch.ops.aten._scaled_mm(**fit)
    for change in (
        {"mat2": zeros(32, 16)},
        {"mat2": zeros(24, 32).t(), "scale_b": scales(1, 24)},
        {"scale_b": scales(16, 1)},
        {"out_dtype": torch.float32},
        {"bias": scales(16)},
        {"scale_a": scales(6, 1)[1:]},
    ):
        with pytest.raises(RuntimeError) as refusal:
            torch.ops.aten._scaled_mm(**fit | change)
        messages.append(str(refusal.value))
    return messages


@standin_only
def test_the_stand_in_refuses_what_cuda_does():
    causes = "column-major", "divisible by 16", "RowWise", "Only bf16", "Bias must", "misaligned"
    for cause, message in zip(causes, on_ranks(1, _refusals, device="cuda")[0], strict=True):
        assert cause in message
