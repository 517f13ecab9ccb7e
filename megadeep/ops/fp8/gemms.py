"""A linear layer's GEMMs under FP8. Only the weight's gradient is multiplied in bf16."""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops import compat
from megadeep.ops.fp8.casts import Casts
from megadeep.ops.fp8.formulas import Rows
from megadeep.ops.fp8.handover import take
from megadeep.ops.fp8.weights import BACKWARD, FORWARD
from megadeep.ops.gemm import Gemms


class Fp8Gemms(Gemms):
    """For a weight that has `WeightCopies`. The operands and the results are bf16."""

    def __init__(self, bf16: Gemms, casts: Casts) -> None:
        self.bf16, self.casts = bf16, casts

    @staticmethod
    def operand(x: Tensor) -> Tensor:
        return x

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.multiply(take(x) or self.casts.rows(x), self._copy(weight, FORWARD), bias)

    def input_gradient(self, grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return self.multiply(take(grad) or self.casts.rows(grad), self._copy(weight, BACKWARD), None)

    def add_gradients(self, grad: Tensor, x: Tensor, of_weight: Tensor, of_bias: Tensor | None) -> None:
        self.bf16.add_gradients(grad, x, of_weight, of_bias)

    def multiply(self, left: Rows, right: Rows, bias: Tensor | None) -> Tensor:
        """left @ right.T + bias. A CPU emulates it: the widened values' products are exact in fp32."""
        if left.values.is_cpu:
            return self.bf16.output(self.casts.widen(left), self.casts.widen(right), bias)
        return compat.scaled_mm(*left, *right, bias)

    def _copy(self, weight: Any, direction: int) -> Rows:
        return weight.fp8_copies[direction]


class JoinedFp8Gemms(Fp8Gemms):
    """For a weight that is put together for each GEMM, and so is cast for each too."""

    def _copy(self, weight: Tensor, direction: int) -> Rows:
        return self.casts.rows(weight if direction == FORWARD else weight.t())
