"""Where the pipeline is cut: arithmetic only, so no rank builds another stage's layers."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate, pairwise

from megadeep.config.training import ParallelConfig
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
    """Forward floating-point operations per token in one layer's products."""
    config = spec.config
    projections = 2 * config.hidden * 2 * (config.hidden + config.key_heads * config.head_width)
    scores = 4 * spec.seq_len * config.hidden
    feed_forward = 2 * config.hidden * config.ffn_width * (3 if config.activation == "swiglu" else 2)
    self_attention = projections + (scores // 2 if depth.stack == "decoder" else scores)
    return self_attention + feed_forward + (projections + scores if depth.has_cross_attention else 0)


def head_flops(spec: ModelSpec) -> int:
    return 2 * spec.config.hidden * spec.vocabulary.size


def model_flops(spec: ModelSpec) -> int:
    return sum(depth.layers * layer_flops(spec, depth) for depth in spec.config.stacks) + head_flops(spec)


def plan_stages(spec: ModelSpec, stages: int) -> list[StagePlan]:
    stacks = spec.config.stacks
    costs = [cost for depth in stacks for cost in [layer_flops(spec, depth)] * depth.layers]
    costs[-1] += head_flops(spec)
    plans = []
    for start, stop in pairwise(balanced_cuts(costs, stages)):
        held, first = {}, 0
        for depth in stacks:
            if layers := range(max(start - first, 0), min(stop - first, depth.layers)):
                held[depth] = layers
            first += depth.layers
        plans.append(StagePlan(held, last=stop == len(costs)))
    return plans


def plan_ranks(spec: ModelSpec, parallel: ParallelConfig) -> list[list[StagePlan]]:
    """What each pipeline rank holds. DualPipeV cuts twice as many stages, and folds them into a V."""
    stages = plan_stages(spec, parallel.stages)
    if parallel.schedule == "dualpipev":
        return [[stages[rank], stages[-1 - rank]] for rank in range(parallel.pipeline)]
    return [[stage] for stage in stages]


def balanced_cuts(costs: list[int], parts: int) -> list[int]:
    """Bounds of `parts` non-empty runs whose dearest is as cheap as possible, and the rest about even."""
    before = [0, *accumulate(costs)]

    def earliest_starts(limit: int) -> list[int]:
        """Where each run starts if the runs are filled up to `limit` from the back."""
        starts = [len(costs)]
        for _ in range(parts):
            starts.append(bisect_left(before, before[starts[-1]] - limit))
        return starts[::-1]

    limit = bisect_left(range(before[-1]), True, key=lambda limit: earliest_starts(limit)[0] == 0)
    earliest, cuts = earliest_starts(limit), [0]
    for part in range(1, parts):
        spent, parts_after = before[cuts[-1]], parts - part
        even = bisect_right(before, spent + (before[-1] - spent) // (parts_after + 1)) - 1
        cuts.append(min(max(even, earliest[part], cuts[-1] + 1), len(costs) - parts_after))
    return [*cuts, len(costs)]
