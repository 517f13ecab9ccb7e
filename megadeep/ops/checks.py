"""Argument checks. The kernels receive bare addresses, so nothing wrong may get past these."""

import torch
from torch import Tensor

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_KERNEL_DTYPES = (torch.float32, *_HALF_DTYPES)


def is_rms(norm: str) -> bool:
    if norm not in ("layernorm", "rmsnorm"):
        raise ValueError(f"norm must be 'layernorm' or 'rmsnorm', not {norm!r}")
    return norm == "rmsnorm"


def check_stream(x: Tensor) -> None:
    if x.dtype not in _KERNEL_DTYPES and x.dtype != torch.float64:
        raise TypeError(f"x must be float32, bfloat16, float16 or float64, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x needs a last dimension of at least 1, but has shape {tuple(x.shape)}")


def check_branch(x: Tensor, branch: Tensor) -> None:
    if branch.shape != x.shape:
        raise ValueError(f"branch has shape {tuple(branch.shape)}, but x has {tuple(x.shape)}")
    if branch.dtype != x.dtype and not (x.dtype == torch.float32 and branch.dtype in _HALF_DTYPES):
        raise TypeError(
            f"branch must have x's dtype, or 16 bits beside a float32 x; it is {branch.dtype}, x is {x.dtype}"
        )
    if branch.device != x.device:
        raise ValueError(f"branch is on {branch.device}, but x is on {x.device}")


def check_parameter(x: Tensor, name: str, parameter: Tensor) -> None:
    if parameter.shape != (x.shape[-1],):
        raise ValueError(f"{name} has shape {tuple(parameter.shape)}, but x is {x.shape[-1]} wide")
    if parameter.dtype not in _KERNEL_DTYPES and parameter.dtype != x.dtype:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or x's dtype, not {parameter.dtype}")
    if parameter.device != x.device:
        raise ValueError(f"{name} is on {parameter.device}, but x is on {x.device}")
