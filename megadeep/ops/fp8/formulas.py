"""The cast to FP8 in plain PyTorch: its definition, its fallback and the self-check's reference.

A scale that is a power of two moves only the exponent. So a tensor rank that sees a part of a row, and finds
a smaller scale for it, rounds each value to the same number, unless the value is near underflow.
"""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0  # 1.75 · 2^8
MULTIPLE = 16  # of a weight's two sides
_LEAST_EXPONENT = -100  # of a scale, so that a value times its scale is a normal number in bf16


class Rows(NamedTuple):
    """An operand of an FP8 GEMM, which sums along its rows. Each stands for its values times its scale."""

    values: Tensor  # [rows, width], e4m3
    scales: Tensor  # [rows, 1], fp32

    @staticmethod
    def empty(like: Tensor, rows: int, width: int) -> "Rows":
        values = like.new_empty((rows, width), dtype=E4M3)
        return Rows(values, like.new_empty((rows, 1), dtype=torch.float32))


def cast(x: Tensor) -> Rows:
    """Each row gets the least scale at which it fits. A row that is not finite becomes all NaN."""
    x = x.float()
    largest = x.abs().amax(dim=-1, keepdim=True)
    # A mantissa above 1.75 carries into the exponent.
    exponent = ((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 127 - 8
    scales = ((exponent.clamp(min=_LEAST_EXPONENT) + 127) << 23).view(torch.float32)
    scales = scales.where(largest.isfinite(), torch.nan)
    # What PyTorch's cast does beyond the largest value differs between its versions.
    return Rows((x / scales).clamp(-LARGEST, LARGEST).to(E4M3).contiguous(), scales)


def widen(rows: Rows) -> Tensor:
    """The numbers that the rows stand for. bf16 holds them exactly."""
    return (rows.values.float() * rows.scales).bfloat16()
