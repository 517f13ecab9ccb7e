"""Linear layers split over tensor ranks. A column-parallel one feeds a row-parallel one with no transfer."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.ops.activations import Activation
from megadeep.ops.backends import Backend
from megadeep.parallel.accumulating import (
    LinearOperands,
    column_parallel,
    joined_column_parallel,
    row_parallel,
)
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import Shard, ShardedModule


class Branch(NamedTuple):
    """A sublayer's output, whose bias the fused op adds."""

    value: Tensor  # [tokens, hidden]
    bias: Tensor | None


class ColumnParallelLinear(ShardedModule):
    """Projections of one input, packed into one GEMM. Each rank computes its share of each output."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        tensors: list[TensorSpec],
        group: TensorGroup,
        backend: Backend,
        fanned_out: bool = False,
        adds_bias_gradient: bool = True,
    ) -> None:
        """`fanned_out`: the input has passed through `TensorGroup.fan_out` already.

        Without `adds_bias_gradient`, fused accumulation leaves that to the kernel that reads the output.
        """
        super().__init__()
        self.adds_bias_gradient = adds_bias_gradient
        self.group, self.backend = TensorGroup() if fanned_out else group, backend
        weights = [Shard.of(each, group.rank, group.size) for each in tensors if each.kind == "matrix"]
        biases = [Shard.of(each, group.rank, group.size) for each in tensors if each.kind == "bias"]
        inputs = weights[0].shape[1]
        width = sum(len(weight.span) for weight in weights) // inputs
        self.declare("weight", (width, inputs), *weights)
        if biases:
            self.declare("bias", (width,), *biases)
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        """[held tokens, inputs] to [tokens, this rank's outputs]."""
        if self.backend.fuses_accumulation():
            return column_parallel(x, self._operands)
        return F.linear(self.group.fan_out(x), self.weight, self.bias)

    @cached_property
    def _operands(self) -> LinearOperands:
        gemms = self.backend.layer_gemms(self.weight)
        return LinearOperands(
            self.weight, self.bias, self.group, self.backend, gemms, self.adds_bias_gradient
        )


class PartlyFrozenLinear(ShardedModule):
    """Stands in for a `ColumnParallelLinear` that would pack frozen tensors with ones that train.

    Each tensor is a parameter of its own, so that a frozen one needs no gradient and no GEMM for it.
    """

    bias = None  # It adds its biases' gradients itself, so it has none to leave to another kernel.

    def __init__(
        self, tensors: list[TensorSpec], group: TensorGroup, backend: Backend, fanned_out: bool
    ) -> None:
        super().__init__()
        self.group, self.backend = TensorGroup() if fanned_out else group, backend
        self.weight_names = [f"{each.role}_weight" for each in tensors if each.kind == "matrix"]
        self.bias_names = [f"{each.role}_bias" for each in tensors if each.kind == "bias"]
        for tensor in tensors:
            shard, inputs = Shard.of(tensor, group.rank, group.size), tensor.shape[1:]
            name = f"{tensor.role}_{'weight' if inputs else 'bias'}"
            self.declare(name, (len(shard.span) // math.prod(inputs), *inputs), shard)

    @staticmethod
    def is_needed(tensors: list[TensorSpec]) -> bool:
        return len({(each.kind, each.trains) for each in tensors}) > len({each.kind for each in tensors})

    def forward(self, x: Tensor) -> Tensor:
        weights = [getattr(self, name) for name in self.weight_names]
        biases = [getattr(self, name) for name in self.bias_names]
        if self.backend.fuses_accumulation():
            operands = LinearOperands(weights, biases, self.group, self.backend, self.backend.joined_gemms())
            return joined_column_parallel(x, operands)
        x = self.group.fan_out(x)
        return torch.cat(
            [F.linear(x, w, biases[n] if biases else None) for n, w in enumerate(weights)], dim=1
        )


class RowParallelLinear(ShardedModule):
    """Each rank multiplies its share of the input, and the results are all-reduced."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, tensors: list[TensorSpec], group: TensorGroup, backend: Backend) -> None:
        """`tensors` are the weight and, if there is one, the bias."""
        super().__init__()
        weight = Shard.of(tensors[0], group.rank, group.size)
        outputs = weight.shape[0]
        self.declare("weight", (outputs, len(weight.span) // outputs), weight)
        self.declare_whole("bias", tensors[1] if tensors[1:] else None)
        self.group, self.backend = group, backend

    def forward(
        self, x: Tensor, activation: Activation | None = None, bias_in_x: Tensor | None = None
    ) -> Branch:
        """[tokens, this rank's inputs], through the activation, to [held tokens, outputs].

        Where accumulation is fused, the activation adds the gradient of `bias_in_x`.
        """
        if self.backend.fuses_accumulation():
            return Branch(row_parallel(x, self._operands, activation, (bias_in_x,)), self.bias)
        x = x if activation is None else activation.formula(x)
        return Branch(self.group.sum(F.linear(x, self.weight)), self.bias)

    @cached_property
    def _operands(self) -> LinearOperands:
        gemms = self.backend.layer_gemms(self.weight)
        return LinearOperands(self.weight, None, self.group, self.backend, gemms)
