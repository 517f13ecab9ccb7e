"""Where the pipeline is cut: arithmetic only, so no rank builds another stage's layers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from megadeep.config.parallel import ParallelConfig
from megadeep.model.spec import ModelSpec
from megadeep.rules import Depth


@dataclass(frozen=True)
class StagePlan:
    layers: dict[Depth, range]  # by stack, with global layer numbers
    last: bool

    def holds_tokens(self, tied: bool) -> bool:
        """Whether the stage needs the token embedding: to enter a stack, or as its head."""
        return (tied and self.last) or any(layers.start == 0 for layers in self.layers.values())


def layer_flops(spec: ModelSpec, depth: Depth) -> int:
    """Forward floating-point operations per token in one layer's GEMMs and attention."""
    config = spec.config
    projections = 2 * config.hidden * 2 * (config.attention_width + config.key_heads * config.head_width)
    scores = 4 * spec.seq_len * config.attention_width
    feed_forward = 2 * config.hidden * config.ffn_width * (3 if config.activation == "swiglu" else 2)
    self_attention = projections + (scores // 2 if depth.stack == "decoder" else scores)
    return self_attention + feed_forward + (projections + scores if depth.has_cross_attention else 0)


def head_flops(spec: ModelSpec) -> int:
    return 2 * spec.config.hidden * spec.vocabulary.size


def model_flops(spec: ModelSpec) -> int:
    return sum(depth.layers * layer_flops(spec, depth) for depth in spec.config.stacks) + head_flops(spec)


def plan_stages(spec: ModelSpec, stages: int) -> list[StagePlan]:
    stacks = spec.config.stacks
    count, first_layers = sum(depth.layers for depth in stacks), stacks[0].layers
    first_cost, last_cost, head = (
        layer_flops(spec, stacks[0]),
        layer_flops(spec, stacks[-1]),
        head_flops(spec),
    )

    def cost_before(layer: int) -> int:
        return (
            layer * last_cost + min(layer, first_layers) * (first_cost - last_cost) + head * (layer == count)
        )

    plans = []
    for start, stop in pairwise(balanced_cuts(cost_before, count, stages)):
        held, first = {}, 0
        for depth in stacks:
            if layers := range(max(start - first, 0), min(stop - first, depth.layers)):
                held[depth] = layers
            first += depth.layers
        plans.append(StagePlan(held, last=stop == count))
    return plans


def plan_ranks(spec: ModelSpec, parallel: ParallelConfig) -> list[list[StagePlan]]:
    """What each pipeline rank holds, by chunk."""
    schedule, stages = parallel.pipeline_schedule, plan_stages(spec, parallel.stages)
    return [[stages[stage] for stage in schedule.stages_of(rank)] for rank in range(schedule.ranks)]


def balanced_cuts(cost_before: Callable[[int], int], count: int, parts: int) -> list[int]:
    """Bounds of `parts` non-empty runs whose dearest is as cheap as possible, and the rest about even."""
    bounds, total = range(count + 1), cost_before(count)

    def earliest_starts(limit: int) -> list[int]:
        """Where each run starts if the runs are filled up to `limit` from the back."""
        starts = [count]
        for _ in range(parts):
            starts.append(bisect_left(bounds, cost_before(starts[-1]) - limit, key=cost_before))
        return starts[::-1]

    low, high = 0, total  # `bisect` cannot search a range this long.
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if earliest_starts(middle)[0] == 0 else (middle + 1, high)
    earliest, cuts = earliest_starts(low), [0]
    for part in range(1, parts):
        spent, parts_after = cost_before(cuts[-1]), parts - part
        even = bisect_right(bounds, spent + (total - spent) // (parts_after + 1), key=cost_before) - 1
        cuts.append(min(max(even, earliest[part], cuts[-1] + 1), count - parts_after))
    return [*cuts, count]
