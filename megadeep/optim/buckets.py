"""Cutting a rank's layers into buckets, whose matrices cross the data ranks together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

from megadeep.config.layout import REPLICAS, Layout
from megadeep.config.model import ModelConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.config.zero import GRADIENT_PLACES, LEAST_OFFLOAD_PARTS, Zero
from megadeep.model.cuts import StagePlan
from megadeep.rules import StackName
from megadeep.schedules.orders import Pass

_FULL_BUCKETS = 16  # that a rank's layers would fill; each bucket costs launches
# A pooled bucket is one layer. Small layers are joined until their transfers are long enough to be efficient.
_POOLED_ELEMENTS, _LEAST_POOLED_BUCKETS = 1 << 25, 32


class Bucket(NamedTuple):
    stack: StackName
    layers: range
    chunk: int = 0


@dataclass(frozen=True)
class Buckets:
    """A rank's buckets in forward order, and the order in which a step visits them."""

    all: list[Bucket]
    zero: Zero
    replicas: int
    passes: Sequence[Pass]  # of a step
    is_pipelined: bool

    @classmethod
    def of(
        cls,
        plans: list[StagePlan],
        model: ModelConfig,
        parallel: ParallelConfig,
        layout: Layout,
        passes: Sequence[Pass],
    ) -> Self:
        zero, replicas = parallel.zero_settings, layout.size(*REPLICAS)
        size = pooled_layers(_layers(plans), model, parallel)
        buckets = _cut(plans, size, size) if zero.pools_gradients(replicas) else plan_buckets(plans, replicas)
        return cls(buckets, zero, replicas, passes, parallel.stages > 1)

    @property
    def are_pooled(self) -> bool:
        return self.zero.pools_gradients(self.replicas)

    @cached_property
    def weight_places(self) -> list[int]:
        count = weight_place_count(len(self.all), self.zero, self.replicas, self.is_pipelined)
        return _choose_places(self.visits(), count) if count else []

    @property
    def gradient_places(self) -> list[int]:
        return [number % GRADIENT_PLACES for number in range(len(self.all))]

    @property
    def updated_at_once(self) -> int:
        return updated_at_once(len(self.all), self.zero, self.replicas)

    def visits(self) -> Iterator[int]:
        """The buckets' numbers, in the order in which a step's passes read their weights."""
        of_chunk: dict[int, list[int]] = {}
        for number, bucket in enumerate(self.all):
            of_chunk.setdefault(bucket.chunk, []).append(number)
        for kind, chunk, _ in self.passes:
            if kind != "weights":
                yield from of_chunk[chunk][:: 1 if kind == "forward" else -1]


def plan_buckets(plans: list[StagePlan], data_ranks: int) -> list[Bucket]:
    """The buckets of stage 1. A lone data rank sends nothing, so has none."""
    # The first bucket's transfers find no pass to hide behind, so it is one layer, and the next ones double.
    return _cut(plans, 1, -(-_layers(plans) // _FULL_BUCKETS)) if data_ranks > 1 else []


def weight_place_count(buckets: int, zero: Zero, replicas: int, is_pipelined: bool) -> int:
    """In a pipeline, a pass may start far from where the last one ended. That takes a third place."""
    return min(buckets, 2 + is_pipelined) * zero.pools_weights(replicas)


def updated_at_once(buckets: int, zero: Zero, replicas: int) -> int:
    """Under offload, so many buckets are updated together. That gives all ranks some of Muon's matrices.

    A rank's ranges of them are no larger than one whole bucket.
    """
    return max(1, min(zero.dividing(replicas), buckets // LEAST_OFFLOAD_PARTS))


def pooled_layers(layers: int, model: ModelConfig, parallel: ParallelConfig) -> int:
    """The layers in each pooled bucket of a rank that has so many."""
    # A mixture's layer is large. And a bucket defers all of its weights' gradients, or none.
    if model.experts or parallel.recompute_every > 1:
        return 1
    enough = _POOLED_ELEMENTS * parallel.tensor // (12 * model.hidden**2)
    return max(1, min(enough, layers // _LEAST_POOLED_BUCKETS))


def _choose_places(visits: Iterable[int], count: int) -> list[int]:
    """Gives each bucket one of `count` places, and where it can, another than those visited next to it.

    Only then can a bucket be gathered while the one before it is in use.
    """
    neighbours: dict[int, Counter[int]] = defaultdict(Counter)
    for pair, times in Counter(pairwise(visits)).items():
        for one, other in (pair, pair[::-1]):
            neighbours[one][other] += times
    places: list[int] = []
    for bucket in range(len(neighbours)):
        places.append(_least_disputed(neighbours[bucket], places, count))
    return places


def _least_disputed(neighbours: Mapping[int, int], places: Sequence[int], count: int) -> int:
    disputes = [0] * count
    for other, times in neighbours.items():
        if other < len(places):
            disputes[places[other]] += times
    return disputes.index(min(disputes))


def _layers(plans: list[StagePlan]) -> int:
    return sum(len(layers) for plan in plans for layers in plan.layers.values())


def _cut(plans: list[StagePlan], size: int, full: int) -> list[Bucket]:
    """The first bucket has `size` layers, and the next ones double up to `full`."""
    buckets = []
    for chunk, plan in enumerate(plans):
        for depth, layers in plan.layers.items():
            left = layers
            while left:
                buckets.append(Bucket(depth.stack, left[:size], chunk))
                left, size = left[size:], min(2 * size, full)
    return buckets
