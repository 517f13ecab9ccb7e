"""Linear layers split over tensor ranks. A column-parallel one feeds a row-parallel one with no transfer."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megadeep.ops.activations import Activation
from megadeep.ops.backends import Backend
from megadeep.parallel.accumulating import LinearOperands, column_parallel, row_parallel
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import ParameterGroup, Shard, ShardedModule

_SPLIT = ParameterGroup(split=True, decay=True, low_precision=True)


class Matrix(NamedTuple):
    """One logical weight matrix, with its unsharded shape."""

    name: str
    inputs: int
    outputs: int
    gain: float
    bias: bool = True

    @property
    def std(self) -> float:
        """Xavier-normal."""
        return self.gain * math.sqrt(2 / (self.inputs + self.outputs))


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
        projections: list[Matrix],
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
        shares = [(projection, group.share(projection.outputs)) for projection in projections]
        width = sum(len(rows) for _, rows in shares)
        weights = [Shard.rows(f"{p.name}.weight", (p.outputs, p.inputs), rows, p.std) for p, rows in shares]
        self.declare("weight", (width, projections[0].inputs), _SPLIT, *weights)
        if projections[0].bias:
            biases = [Shard.rows(f"{p.name}.bias", (p.outputs,), rows) for p, rows in shares]
            self.declare("bias", (width,), replace(_SPLIT, decay=False), *biases)
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        """[held tokens, inputs] to [tokens, this rank's outputs]."""
        if self.backend.fuses_accumulation():
            return column_parallel(x, self._operands)
        return F.linear(self.group.fan_out(x), self.weight, self.bias)

    @cached_property
    def _operands(self) -> LinearOperands:
        gemms = self.backend.gemms(self.weight)
        return LinearOperands(
            self.weight, self.bias, self.group, self.backend, gemms, self.adds_bias_gradient
        )


class RowParallelLinear(ShardedModule):
    """Each rank multiplies its share of the input, and the results are all-reduced."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, projection: Matrix, group: TensorGroup, backend: Backend) -> None:
        super().__init__()
        name, inputs, outputs, _, has_bias = projection
        columns = group.share(inputs)
        weight = Shard.columns(f"{name}.weight", (outputs, inputs), columns, projection.std)
        self.declare("weight", (outputs, len(columns)), _SPLIT, weight)
        if has_bias:
            bias = Shard.whole(f"{name}.bias", (outputs,))
            self.declare("bias", (outputs,), ParameterGroup(), bias)
        else:
            self.bias = None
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
        return LinearOperands(self.weight, None, self.group, self.backend, self.backend.gemms(self.weight))
