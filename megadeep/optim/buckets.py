"""Cutting a rank's layers into buckets, whose matrices cross the data ranks together."""

from typing import NamedTuple

from megadeep.model.cuts import StagePlan
from megadeep.rules import StackName

_FULL_BUCKETS = 16  # that a rank's layers would fill; each bucket costs launches


class Bucket(NamedTuple):
    stack: StackName
    layers: range


def plan_buckets(plans: list[StagePlan], data_ranks: int) -> list[Bucket]:
    """Cuts a rank's layers into buckets, in forward order. A lone data rank sends nothing, so has none."""
    if data_ranks == 1:
        return []
    full = -(-sum(len(layers) for plan in plans for layers in plan.layers.values()) // _FULL_BUCKETS)
    # The first bucket's transfers find no pass to hide behind, so it is one layer, and the next ones double.
    buckets, size = [], 1
    for plan in plans:
        for depth, layers in plan.layers.items():
            left = layers
            while left:
                buckets.append(Bucket(depth.stack, left[:size]))
                left, size = left[size:], min(2 * size, full)
    return buckets
