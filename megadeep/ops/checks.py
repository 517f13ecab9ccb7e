"""Argument checks. The kernels receive bare addresses, so nothing wrong may get past these."""

import torch
from torch import Tensor

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_KERNEL_DTYPES = (torch.float32, *_HALF_DTYPES)


def is_rms(norm: str) -> bool:
    if norm not in ("layernorm", "rmsnorm"):
        raise ValueError(f"norm must be 'layernorm' or 'rmsnorm', not {norm!r}")
    return norm == "rmsnorm"


def check_tensors(
    x: Tensor, branch: Tensor | None, weight: Tensor | None, bias: Tensor | None, branch_bias: Tensor | None
) -> None:
    # Each property of a tensor is read once: on small inputs these checks take as long as the kernels.
    shape, dtype, device = x.shape, x.dtype, x.device
    if dtype not in _KERNEL_DTYPES and dtype != torch.float64:
        raise TypeError(f"x must be float32, bfloat16, float16 or float64, not {dtype}")
    if not shape or shape[-1] == 0:
        raise ValueError(f"x needs a last dimension of at least 1, but has shape {tuple(shape)}")

    if branch is not None:
        if branch.shape != shape:
            raise ValueError(f"branch has shape {tuple(branch.shape)}, but x has {tuple(shape)}")
        if branch.dtype != dtype and not (dtype == torch.float32 and branch.dtype in _HALF_DTYPES):
            raise TypeError(
                "branch must have x's dtype, or 16 bits beside a float32 x, "
                f"but branch is {branch.dtype} and x is {dtype}"
            )
        if branch.device != device:
            raise ValueError(f"branch is on {branch.device}, but x is on {device}")

    one_row = (shape[-1],)
    for name, parameter in (("weight", weight), ("bias", bias), ("branch_bias", branch_bias)):
        if parameter is None:
            continue
        if parameter.shape != one_row:
            raise ValueError(f"{name} has shape {tuple(parameter.shape)}, but x is {shape[-1]} wide")
        if parameter.dtype not in _KERNEL_DTYPES and parameter.dtype != dtype:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or x's dtype, not {parameter.dtype}")
        if parameter.device != device:
            raise ValueError(f"{name} is on {parameter.device}, but x is on {device}")
