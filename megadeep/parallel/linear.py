"""Linear layers split over tensor ranks. A column-parallel one feeds a row-parallel one with no transfer."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megadeep.ops.activations import Activation
from megadeep.ops.linear import find_route
from megadeep.parallel import direct
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import ParameterGroup, Shard, ShardedModule


def _matrix(rate_group: str) -> ParameterGroup:
    return ParameterGroup(split=True, decay=True, low_precision=True, rate_group=rate_group)


class Projection(NamedTuple):
    """One logical matrix, with its whole shape."""

    name: str
    inputs: int
    outputs: int
    gain: float

    @property
    def std(self) -> float:
        """Xavier-normal."""
        return self.gain * math.sqrt(2 / (self.inputs + self.outputs))


class Branch(NamedTuple):
    """A sublayer's output, whose bias the fused residual op adds."""

    value: Tensor
    bias: Tensor


class ColumnParallelLinear(ShardedModule):
    """Projections of one input, packed into one product. Each rank computes its share of each output."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        projections: list[Projection],
        rate_group: str,
        group: TensorGroup,
        fused: bool,
        fanned_out: bool = False,
    ) -> None:
        """`fanned_out`: the input has passed through `TensorGroup.fan_out` already."""
        super().__init__()
        self.group, self.fused = TensorGroup() if fanned_out else group, fused
        shares = [(projection, group.share(projection.outputs)) for projection in projections]
        width = sum(len(rows) for _, rows in shares)
        weights = [Shard.rows(f"{p.name}.weight", (p.outputs, p.inputs), rows, p.std) for p, rows in shares]
        biases = [Shard.rows(f"{p.name}.bias", (p.outputs,), rows) for p, rows in shares]
        self.declare("weight", (width, projections[0].inputs), _matrix(rate_group), *weights)
        self.declare("bias", (width,), replace(_matrix(rate_group), decay=False), *biases)

    def forward(self, x: Tensor) -> Tensor:
        if self.runs_direct():
            return direct.from_stream(x, self._layer)
        return F.linear(self.group.fan_out(x), self.weight, self.bias)

    @cached_property
    def _layer(self) -> direct.Layer:
        return direct.Layer(self.weight, self.bias, self.group, find_route(self.weight, self.fused))


class RowParallelLinear(ShardedModule):
    """Each rank multiplies its share of the input, and the products are summed."""

    weight: Tensor
    bias: Tensor

    def __init__(self, projection: Projection, rate_group: str, group: TensorGroup, fused: bool) -> None:
        super().__init__()
        name, inputs, outputs, _ = projection
        columns = group.share(inputs)
        weight = Shard.columns(f"{name}.weight", (outputs, inputs), columns, projection.std)
        self.declare("weight", (outputs, len(columns)), _matrix(rate_group), weight)
        bias = Shard.whole(f"{name}.bias", (outputs,))
        self.declare("bias", (outputs,), ParameterGroup(rate_group=rate_group), bias)
        self.group, self.fused = group, fused

    def forward(self, x: Tensor, activation: Activation | None = None) -> Branch:
        if self.runs_direct():
            return Branch(direct.to_stream(x, self._layer, activation), self.bias)
        x = x if activation is None else activation.formula(x)
        return Branch(self.group.sum(F.linear(x, self.weight)), self.bias)

    @cached_property
    def _layer(self) -> direct.Layer:
        return direct.Layer(self.weight, None, self.group, find_route(self.weight, self.fused))
