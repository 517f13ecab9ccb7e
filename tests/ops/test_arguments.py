"""Wrong arguments raise in Python, and never reach the kernels."""

import pytest
import torch

from megadeep import ops
from megadeep.ops.fused_norm.operator import fused_norm
from megadeep.ops.native import KernelsUnavailable

KEYS = torch.arange(4)


def arguments(**changes):
    tensors = {"x": torch.ones(4, 8), "branch": torch.ones(4, 8), "weight": torch.ones(8), "bias": None}
    return tensors | {"alpha": 2.0} | changes


@pytest.mark.parametrize(
    ("op", "kernels"), [(ops.residual_norm, "native"), (ops.skip_norm_with_copy, "torch")]
)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(())}, ValueError, "x needs a last dimension"),
        ({"x": torch.ones(4, 0)}, ValueError, "x needs a last dimension"),
        ({"x": torch.ones(4, 8, dtype=torch.int32)}, TypeError, "x must be"),
        ({"x": torch.ones(4, 8).bfloat16()}, TypeError, "branch must have x's dtype"),
        ({"branch": torch.ones(1, 8)}, ValueError, "branch has shape"),
        ({"branch": torch.ones(4, 8).double()}, TypeError, "branch must have x's dtype"),
        ({"branch": torch.ones(4, 8, device="meta")}, ValueError, "branch is on meta"),
        ({"weight": torch.ones(7)}, ValueError, "weight has shape"),
        ({"weight": torch.ones(1, 8)}, ValueError, "weight has shape"),
        ({"weight": torch.ones(8).double()}, TypeError, "weight must be"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": None}, TypeError, "weight"),
        ({"branch": None}, TypeError, "branch"),
        ({"bias": torch.ones(9)}, ValueError, "bias has shape"),
        ({"branch_bias": torch.ones(8).long()}, TypeError, "branch_bias must be"),
        ({"alpha": torch.tensor(2.0)}, TypeError, "alpha must be a number"),
        ({"norm": "batchnorm"}, ValueError, "norm must be"),
        ({"kernels": "fast"}, ValueError, "kernels must be"),
        ({"dropout": ops.Dropout(1.0, KEYS, 0)}, ValueError, "rate"),
        ({"dropout": ops.Dropout(-0.1, KEYS, 0)}, ValueError, "rate"),
        ({"dropout": ops.Dropout(0.1, KEYS, -1)}, ValueError, "site"),
        ({"dropout": ops.Dropout(0.1, KEYS[:3], 0)}, ValueError, "row_keys has shape"),
        ({"dropout": ops.Dropout(0.1, KEYS.int(), 0)}, TypeError, "row_keys must be int64"),
        ({"dropout": ops.Dropout(0.1, KEYS.to("meta"), 0)}, ValueError, "row_keys is on meta"),
    ],
)
def test_a_wrong_argument_raises(op, kernels, changes, error, message, use_kernels):
    use_kernels(None)
    with pytest.raises(error, match=message):
        op(**arguments(kernels=kernels) | changes)


def test_the_operator_checks_for_itself(use_kernels):
    use_kernels(None)
    x = torch.ones(4, 8)
    with pytest.raises(ValueError, match=r"expected torch.float32 \(8,\)"):
        fused_norm(x, x, torch.ones(7), None, None, None, False, False, 2.0, 1e-5, 0.0, 0, False)


@pytest.mark.parametrize(("target", "reason"), [(torch.float64, "float64"), ("meta", "meta devices")])
def test_what_the_kernels_do_not_take_runs_on_pytorch_unless_native_is_demanded(target, reason):
    given = {
        name: value.to(target) if torch.is_tensor(value) else value for name, value in arguments().items()
    }
    out = ops.residual_norm(**given)
    assert (out.dtype, out.device) == (given["x"].dtype, given["x"].device)
    with pytest.raises(KernelsUnavailable, match=reason):
        ops.residual_norm(**given, kernels="native")


def test_a_tensor_without_memory_raises():
    with pytest.raises(ValueError, match="without memory"):
        ops.residual_norm(**arguments(branch=torch._efficientzerotensor(4, 8)), kernels="native")
