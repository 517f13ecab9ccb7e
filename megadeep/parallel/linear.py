"""Linear layers split over tensor ranks. A column-parallel one feeds a row-parallel one with no transfer."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import Shard, ShardedModule, Treatment


def _matrix(rate_group: str) -> Treatment:
    return Treatment(split=True, decay=True, low_precision=True, rate_group=rate_group)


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
    """Projections of one input, packed into one product. Each rank computes its share of each output.

    The input must have passed through `TensorGroup.fan_out`.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, projections: list[Projection], rate_group: str, group: TensorGroup) -> None:
        super().__init__()
        shares = [(projection, group.share(projection.outputs)) for projection in projections]
        self.widths = [len(rows) for _, rows in shares]
        weights = [Shard.rows(f"{p.name}.weight", (p.outputs, p.inputs), rows, p.std) for p, rows in shares]
        biases = [Shard.rows(f"{p.name}.bias", (p.outputs,), rows) for p, rows in shares]
        self.declare("weight", (sum(self.widths), projections[0].inputs), _matrix(rate_group), *weights)
        self.declare("bias", (sum(self.widths),), replace(_matrix(rate_group), decay=False), *biases)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        packed = F.linear(x, self.weight, self.bias)
        return packed.split_with_sizes(self.widths, dim=-1) if len(self.widths) > 1 else (packed,)


class RowParallelLinear(ShardedModule):
    """Each rank multiplies its share of the input, and the products are summed."""

    weight: Tensor
    bias: Tensor

    def __init__(self, projection: Projection, rate_group: str, group: TensorGroup) -> None:
        super().__init__()
        name, inputs, outputs, _ = projection
        columns = group.share(inputs)
        weight = Shard.columns(f"{name}.weight", (outputs, inputs), columns, projection.std)
        self.declare("weight", (outputs, len(columns)), _matrix(rate_group), weight)
        bias = Shard.whole(f"{name}.bias", (outputs,))
        self.declare("bias", (outputs,), Treatment(rate_group=rate_group), bias)
        self.group = group

    def forward(self, x: Tensor) -> Branch:
        return Branch(self.group.sum(F.linear(x, self.weight)), self.bias)
