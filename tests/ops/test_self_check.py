from itertools import product

import pytest
import torch

from megadeep import ops
from megadeep.ops import native
from megadeep.ops.self_check.kernels import first_norm_mismatch

DTYPES = torch.float32, torch.bfloat16, torch.float16


class FaultyKernels:
    """The real kernels, but one tensor of one direction's call is spoiled afterwards."""

    def __init__(self, direction, index, spoil):
        real = native.kernels_for(torch.device("cpu"))
        for name in (name for name in dir(real) if not name.startswith("_")):
            setattr(self, name, getattr(real, name))

        def faulty(*call):
            getattr(real, direction)(*call)
            if (tensor := call[-2][index]) is not None:
                spoil(tensor.view(-1)[-1:])

        setattr(self, direction, faulty)


def nudge(element):
    element.add_(0.5)


def refuse(element):
    raise RuntimeError("launch failed")


@pytest.mark.parametrize(
    ("width", "branch_dtype", "norm"),
    [*product([1, 2, 33], DTYPES, ["layernorm", "rmsnorm"]), *product([4096], DTYPES, ["layernorm"])],
)
def test_sound_kernels_pass(width, branch_dtype, norm):
    status = ops.check_kernels("cpu", width, branch_dtype, "auto", norm, streams=3 if width > 2 else 1)
    assert (status.backend, status.self_check) == ("native", "passed")
    assert ops.build_info()["vector_instructions"] in status.reason


@pytest.mark.parametrize(
    ("direction", "index", "spoil", "message"),
    [
        ("forward", 6, nudge, "the output is off"),
        ("product", 3, nudge, "a GEMM is off"),
        ("forward", 7, nudge, "the copy is off"),
        ("backward", 6, lambda element: element.fill_(torch.nan), "the gradient of x is off by nan"),
        ("backward", 7, nudge, "the gradient of branch is off"),
        ("backward", 8, nudge, "the gradient of weight is off"),
        ("backward", 9, nudge, "the gradient of bias is off"),
        ("backward", 10, nudge, "the gradient of branch_bias is off"),
        ("attention", 5, nudge, "attention's gradient is off"),
        ("activation", 1, nudge, "gelu at width 272 is off"),
        ("activation", 3, nudge, "the gradient of gelu at width 272 is off"),
        ("activation", 4, lambda element: element.zero_().add_(99), "the bias's gradient of gelu"),
        ("rotary", 5, nudge, "the rotary positions at width 80 is off"),
        ("rotary", 6, lambda element: element.zero_().add_(99), "the bias's gradient of the rotary"),
        ("cross_entropy", 0, nudge, "the gradient of the cross-entropy"),
        ("cross_entropy", 4, nudge, "the cross-entropy of 2101 ids is off"),
        ("forward", 6, refuse, "launch failed"),
    ],
)
def test_a_fault_is_reported_and_not_raised(direction, index, spoil, message, use_kernels):
    use_kernels(FaultyKernels(direction, index, spoil))
    status = ops.check_kernels("cpu", 64, torch.bfloat16, "native")
    assert status.backend == "torch"
    assert status.self_check.startswith("failed: ")
    assert message in status.self_check
    assert message in status.reason


def test_all_cases_share_one_draw(monkeypatch):
    shapes, draw = [], torch.randn
    monkeypatch.setattr(torch, "randn", lambda shape, **rest: shapes.append(shape) or draw(shape, **rest))
    assert first_norm_mismatch(torch.device("cpu"), 8, torch.bfloat16, "layernorm") == ""
    assert shapes.count((67, 8)) == 4


def test_nothing_runs_when_pytorch_is_asked_for(use_kernels):
    use_kernels(None)
    assert ops.check_kernels("cpu", 64, torch.float32, "torch")[::2] == ("torch", "not run")


def test_a_device_without_kernels_gives_the_reason():
    assert ops.backend("meta") == "torch"
    status = ops.check_kernels("meta", 64, torch.float32, "native")
    assert status == ("torch", "there are no native kernels for meta devices", "not run")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_neither_depends_on_nor_changes_global_state(mode):
    random_state = torch.get_rng_state()
    with mode():
        assert ops.check_kernels("cpu", 64, torch.float32, "auto").self_check == "passed"
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("direction", "index", "message"),
    [
        ("streams_forward", 14, "the output is off"),
        ("streams_backward", 24, "the gradient of"),
        ("streams_backward", 26, "the gradient of weight is off"),
        ("streams_backward", 29, "under pre-ln"),
        ("streams_backward", 32, "the gradient of the shares is off"),
    ],
)
def test_a_fault_in_the_streams_op_is_found_where_a_model_has_streams(direction, index, message, use_kernels):
    use_kernels(FaultyKernels(direction, index, nudge))
    assert ops.check_kernels("cpu", 16, torch.float32, "auto").self_check == "passed"
    assert message in ops.check_kernels("cpu", 16, torch.float32, "auto", streams=2).self_check
