"""Cutting a rank's layers into buckets, whose matrices cross the data ranks together."""

from typing import NamedTuple

from megadeep.model.cuts import StagePlan
from megadeep.rules import StackName

# Only the first bucket's transfers find no pass to hide behind, and each further bucket costs launches.
BUCKETS_PER_RANK = 16


class Bucket(NamedTuple):
    stack: StackName
    layers: range


def plan_buckets(plans: list[StagePlan], data_ranks: int) -> list[Bucket]:
    """In the order of the forward pass. A lone data rank sends nothing, and gets none."""
    if data_ranks == 1:
        return []
    size = -(-sum(len(layers) for plan in plans for layers in plan.layers.values()) // BUCKETS_PER_RANK)
    return [
        Bucket(depth.stack, layers[first : first + size])
        for plan in plans
        for depth, layers in plan.layers.items()
        for first in range(0, len(layers), size)
    ]
