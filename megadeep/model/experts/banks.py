"""The weights of a rank's experts. Each expert's matrix is a tensor of its own, and they lie back to back."""

from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.model.runtime import Runtime
from megadeep.ops.experts.grouped import GroupedGemms
from megadeep.parallel.shard import Shard, ShardedModule


class Stacked(NamedTuple):
    """One projection of all of a rank's experts, as the tuned passes read it."""

    parameter: Any
    weight: Tensor  # [experts, out, in]
    of_weight: Tensor | None  # its fp32 gradient, unless it is frozen
    gemms: GroupedGemms


class ExpertBank(ShardedModule):
    """The projections of some experts, each split over the tensor ranks as a dense feed-forward's are."""

    up: Tensor  # each expert's `up`, and then its `gate`
    up_bias: Tensor | None  # [experts, out]
    down: Tensor

    def __init__(self, tensors: list[TensorSpec], count: int, runtime: Runtime) -> None:
        super().__init__()
        self.count, self.backend, hidden = count, runtime.backend, tensors[0].shape[1]
        shards = [Shard.of(tensor, runtime.group.rank, runtime.group.size) for tensor in tensors]
        ups = [each for each in shards if each.tensor.kind == "matrix" and not each.column_major]
        downs = [each for each in shards if each.column_major]
        self.declare("up", (_elements(ups) // hidden, hidden), *ups)
        self.declare("down", (hidden, _elements(downs) // hidden), *downs)
        if biases := [each for each in shards if each.tensor.kind == "bias"]:
            self.declare("up_bias", (count, _elements(biases) // count), *biases)
        else:
            self.up_bias = None

    def by_expert(self, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the two parameters, or of their gradients, as [experts, out, in]."""
        return up.unflatten(0, (self.count, -1)), down.t().unflatten(0, (self.count, -1)).mT

    @cached_property
    def stacked(self) -> tuple[Stacked, Stacked]:
        parameters: Any = self.up, self.down
        totals = [getattr(each, "main_grad", None) for each in parameters]
        weights = self.by_expert(*(each.detach() for each in parameters))
        of_weights = self.by_expert(*(p if t is None else t for p, t in zip(parameters, totals, strict=True)))
        up, down = (
            Stacked(parameter, weight, None if total is None else view, self.backend.grouped_gemms(weight))
            for parameter, weight, total, view in zip(parameters, weights, totals, of_weights, strict=True)
        )
        return up, down


def _elements(shards: list[Shard]) -> int:
    return sum(len(shard.span) for shard in shards)
