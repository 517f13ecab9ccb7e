"""How evenly a run's mixtures have used their experts of late, from the end of `layers.jsonl`."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from megadeep.checkpoint.url import Location
from megadeep.report.logs import last_steps, reading_layers

_SUMMED_STEPS = 5  # One step's batch may be too small to tell a rare expert from a dead one.
_DEAD_BELOW = 0.1  # of the layer's mean load
_LEAST_MEAN = 20  # tokens for each expert; with fewer, chance alone leaves some without any
_MOST_NAMED = 8  # layers in a warning, and experts of each


class StackLoads(NamedTuple):
    layers: list[int]  # the numbers of the stack's mixtures
    tokens: np.ndarray  # [mixture, expert]

    @property
    def relative(self) -> np.ndarray:
        """Each expert's load over its layer's mean."""
        return self.tokens / self.tokens.mean(axis=1, keepdims=True)


class ExpertLoads(NamedTuple):
    steps: list[int]  # the monitored steps that are summed
    stacks: dict[str, StackLoads]

    @property
    def largest(self) -> float:
        return max(float(each.relative.max()) for each in self.stacks.values())

    @property
    def smallest(self) -> float:
        return min(float(each.relative.min()) for each in self.stacks.values())

    @property
    def period(self) -> str:
        first, last = self.steps[0], self.steps[-1]
        return f"the monitored steps {first:,} to {last:,}" if first < last else f"step {last:,}"

    @property
    def dead(self) -> list[dict[str, Any]]:
        """The layers that have dead experts, each with their numbers."""
        return [
            {"stack": stack, "layer": layer, "experts": starved.tolist()}
            for stack, (layers, tokens) in self.stacks.items()
            for layer, row in zip(layers, tokens, strict=True)
            if row.mean() >= _LEAST_MEAN and len(starved := np.flatnonzero(row < _DEAD_BELOW * row.mean()))
        ]

    @property
    def warning(self) -> str | None:
        if not (dead := self.dead):
            return None
        places = [
            f"{each['stack']} layer {each['layer']}: number {_first_of(each['experts'], ', ', 'more')}"
            for each in dead
        ]
        return (
            f"{sum(len(each['experts']) for each in dead):,} dead expert(s) got under {_DEAD_BELOW:.0%} of "
            f"their layer's mean load in {self.period} ({_first_of(places, '; ', 'more layers')}). "
            "Check model.experts.balance and its rate or weight"
        )


def read_expert_loads(folder: Location) -> ExpertLoads | None:
    """None for a dense model, and before the first monitored step."""
    steps, counts = set(), defaultdict[str, dict[int, list[list[int]]]](lambda: defaultdict(list))
    with reading_layers(folder) as path:
        for row in last_steps(path, _SUMMED_STEPS):
            if any(row.get("expert_tokens", ())):
                steps.add(row["step"])
                counts[str(row["stack"])][int(row["layer"])].append(row["expert_tokens"])
        stacks = {
            stack: StackLoads(
                list(rows), np.array([np.array(each, np.uint64).sum(0) for each in rows.values()])
            )
            for stack, rows in counts.items()
        }
    return ExpertLoads(sorted(steps), stacks) if stacks else None


def _first_of(items: list[Any], separator: str, more: str) -> str:
    left = len(items) - _MOST_NAMED
    return separator.join(map(str, items[:_MOST_NAMED])) + f" and {left:,} {more}" * (left > 0)
