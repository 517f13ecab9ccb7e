"""A norm's output again, from the normalised rows that the fused op has saved."""

import torch
from torch import Tensor

from megadeep.ops.elementwise.launch import Launcher, require, row_groups
from megadeep.ops.native import IS_BFLOAT16


def affine(launcher: Launcher, weight: Tensor, bias: Tensor, normalized: Tensor) -> Tensor:
    """`normalized * weight + bias`, computed in fp32 and rounded to the rows' dtype, outside autograd."""
    rows, width = normalized.shape
    require(normalized, (rows, width), normalized.dtype)
    require(weight, (width,), torch.float32)
    require(bias, (width,), torch.float32)
    numbers, out = (rows, row_groups(rows), IS_BFLOAT16[normalized.dtype], width), launcher.empty(normalized)
    launcher.launch("affine", numbers, (normalized, weight, bias, out))
    return out
