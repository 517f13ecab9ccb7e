"""Where the pipeline is cut: arithmetic only, so no rank builds another stage's layers."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from megadeep.config.parallel import ParallelConfig
from megadeep.description.sublayer import LayerSpec
from megadeep.description.tensors import TensorSpec
from megadeep.model.spec import ModelSpec
from megadeep.rules import Depth


@dataclass(frozen=True)
class StagePlan:
    layers: dict[Depth, range]  # by stack, with global layer numbers
    last: bool

    def holds_tokens(self, tied: bool) -> bool:
        """Whether the stage needs the token embedding: to enter a stack, or as its head."""
        return (tied and self.last) or any(layers.start == 0 for layers in self.layers.values())


def head_flops(spec: ModelSpec) -> int:
    """Returns the head's forward FLOPs for each token."""
    return 2 * spec.token_table.numel


def model_flops(spec: ModelSpec) -> int:
    """Returns the whole model's forward FLOPs for each token of a full sequence."""
    return sum(count * cost for count, cost in _layer_costs(spec)) + head_flops(spec)


def frozen_flops(tensors: Iterable[TensorSpec]) -> int:
    """The FLOPs for each token that a backward pass saves, as frozen matrices need no gradient."""
    return round(
        2 * sum(each.use * each.numel for each in tensors if each.kind == "matrix" and not each.trains)
    )


def frozen_stack_flops(spec: ModelSpec, depth: Depth) -> int:
    """`frozen_flops` of a stack's layers. Only a model that may have frozen tensors is gone through."""
    layers = range(depth.layers) if spec.freeze or spec.config.own_classes else ()
    return sum(frozen_flops(spec.layer_tensors(depth, number)) for number in layers)


def token_flops(spec: ModelSpec) -> int:
    """Returns the forward and backward FLOPs for each token of a full sequence, without recomputation."""
    frozen = sum(frozen_stack_flops(spec, depth) for depth in spec.config.stacks)
    return 3 * model_flops(spec) - frozen - frozen_flops([spec.head or spec.token_table])


def idle_parameters(spec: ModelSpec) -> int:
    """The parameters of the experts that a token does not go to. All others are its active parameters."""
    runs = Counter[LayerSpec]()
    for numbers, layer in (run for depth in spec.config.stacks for run in spec.layers(depth)):
        runs[layer] += len(numbers)
    tensors = (
        (count, each) for layer, count in runs.items() for part in layer.parts for each in part.tensors
    )
    return round(sum(count * each.numel * (1 - each.use) for count, each in tensors))


def streams_crossing(spec: ModelSpec, plan: StagePlan) -> tuple[int, int]:
    """How many values of the hidden dimension enter a stage for each token, and how many leave it.

    Between decoder stages, the encoder's output travels behind the residual stream.
    """
    inner = math.prod(spec.stream_shape) // spec.config.hidden
    (first, first_layers), (last, last_layers) = next(iter(plan.layers.items())), [*plan.layers.items()][-1]
    entering = inner * bool(first_layers.start) + first.has_cross_attention
    leaving = (1 if last_layers.stop == last.layers else inner) + last.has_cross_attention
    return entering, 0 if plan.last else leaving


def _layer_costs(spec: ModelSpec) -> list[tuple[int, int]]:
    """Returns a pair for each run of equal layers: their number, and one layer's FLOPs for each token."""
    runs = (run for depth in spec.config.stacks for run in spec.layers(depth))
    return [(len(numbers), layer.flops_per_token(spec.seq_len)) for numbers, layer in runs]


def plan_stages(spec: ModelSpec, stages: int) -> list[StagePlan]:
    stacks, costs, head = spec.config.stacks, _layer_costs(spec), head_flops(spec)
    firsts = list(accumulate((layers for layers, _ in costs), initial=0))
    totals, count = list(accumulate((layers * cost for layers, cost in costs), initial=0)), firsts[-1]

    def cost_before(layer: int) -> int:
        if layer == count:
            return totals[-1] + head
        run = bisect_right(firsts, layer) - 1
        return totals[run] + (layer - firsts[run]) * costs[run][1]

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


def token_holders(spec: ModelSpec, ranks: list[list[StagePlan]]) -> list[int]:
    """The pipeline ranks that hold the token embedding."""
    tied = spec.config.tie_embeddings
    return [rank for rank, plans in enumerate(ranks) if any(plan.holds_tokens(tied) for plan in plans)]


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
