"""Groups the runs that differ only in their seed, and ranks the groups by their final loss."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from megadeep.report.settings import as_text, changed_by_phases, maths_of
from megadeep.report.summary import Run

T = TypeVar("T")

_OF_ONE_RUN = ("run.dir", "run.seed", "checkpoint.mirror", "train.init_from")
_ALWAYS_NAMED = ("model.layers", "model.hidden", "model.residual", "optimizer.lr")  # where they differ


class Spread(NamedTuple):
    """A figure over a group's seeds."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(statistics.fmean(known), min(known), max(known)) if known else None


@dataclass(frozen=True, eq=False)
class Group:
    """The seeds of one experiment."""

    name: str
    runs: list[Run]
    maths: dict[str, str]  # the settings that they share

    @cached_property
    def finished(self) -> list[Run]:
        """The runs that the group's final figures come from."""
        return [run for run in self.runs if run.has_result]

    @property
    def is_unstable(self) -> bool:
        """Whether a seed has collapsed or diverged, so that the mean of the others flatters the group."""
        return any(run.state in ("collapsed", "diverged") for run in self.runs)

    @cached_property
    def measure(self) -> str:
        """The figure that the group is ranked by."""
        validated = all(run.figures["valid_step"] == run.figures["step"] for run in self.finished)
        return "valid_loss" if validated else "mean_loss"

    @cached_property
    def loss(self) -> Spread | None:
        return self.spread(self.measure)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Sorts the best group first."""
        return self.loss is None, self.is_unstable, self.loss.mean if self.loss else 0.0

    @cached_property
    def yardstick(self) -> tuple[str | None, ...]:
        """What the loss is measured on. Two groups' losses can be compared only if they share it."""
        changed = changed_by_phases(self.runs[0].logs)
        held_out = (self.runs[0].settings | changed).get("data.valid")
        has_own_files = self.measure == "valid_loss" and isinstance(held_out, str | list | dict)
        keys = ["model.arch", "data.tokenizer", "data.valid" if has_own_files else "data.train"]
        return self.measure, *(
            as_text(changed[key]) if key in changed else self.maths.get(key) for key in keys
        )

    def spread(self, figure: str) -> Spread | None:
        return Spread.of(run.figures[figure] for run in self.finished)


def grouped(runs: Sequence[Run]) -> list[Group]:
    """Returns the groups with the best first. Groups whose losses can be compared stay together."""
    maths = {run: maths_of(run.logs, run.settings) for run in runs}
    experiments = split(runs, lambda run: frozenset(maths[run].items()) or run)
    groups = [Group("", seeds, maths[seeds[0]]) for each in experiments for seeds in _without_repeats(each)]
    groups = sorted(_named(groups), key=lambda group: group.rank)
    alike = split(groups, lambda group: group.loss and group.yardstick)
    return [group for each in alike for group in each]


def behind_the_best(groups: Sequence[Group]) -> dict[Group, float]:
    """Returns how far each group's mean loss is above that of the best group that it can be compared with."""
    losses = {group: group.loss.mean for group in groups if group.loss}
    alike = split(losses, lambda group: group.yardstick)
    return {
        group: losses[group] - losses[min(each, key=lambda g: g.rank)] for each in alike for group in each
    }


def summary(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns what `report --json` prints: one object for each run."""
    group_of = {run: group for group in grouped(runs) for run in group.runs}
    return [
        {"name": run.name, "folder": str(run.logs.folder), "state": run.state, "reason": run.reason}
        | {"group": group_of[run].name, "seed": run.seed, **run.figures}
        | {"metrics": run.metrics, "notes": run.cost.notes, "settings": run.settings}
        for run in runs
    ]


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns the items with an equal key as one list, in the order of their first appearance."""
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def telling_keys(settings: Sequence[dict[str, str]]) -> list[str]:
    """Picks a few keys that tell these settings apart. One that follows from the others is left out."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(map(each.get, keys)) for each in settings})

    keys = [key for key in _ALWAYS_NAMED if kinds([key]) > 1]
    for key in dict.fromkeys(key for each in settings for key in each):
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def label(settings: dict[str, str], keys: Sequence[str]) -> str:
    """Writes these keys' values as `layers=16 lr=0.01`, with a section where the name alone is unclear."""
    short = {key: key.rpartition(".")[2] for key in keys if key in settings}
    unclear = {"name", "train", "valid", "options", "schedule", "data"}
    return " ".join(f"{key if name in unclear else name}={settings[key]}" for key, name in short.items())


def _without_repeats(runs: list[Run]) -> list[list[Run]]:
    """A repeated seed is no second sample. Such runs compare layouts or machines, so they stay apart."""

    def repeats(some: list[Run]) -> bool:
        return len({as_text(run.seed) for run in some}) < len(some)

    def all_settings(run: Run) -> str:
        return as_text({key: value for key, value in run.settings.items() if key not in _OF_ONE_RUN})

    parts = split(runs, all_settings) if repeats(runs) else [runs]
    return [seeds for part in parts for seeds in ([[run] for run in part] if repeats(part) else [part])]


def _named(groups: list[Group]) -> list[Group]:
    """Names groups by the settings that tell them apart. With no seeds to join, runs keep their names."""
    has_seeds = any(len(group.runs) > 1 for group in groups)
    keys = telling_keys([group.maths for group in groups if group.maths]) if has_seeds else []
    labels, named = [label(group.maths, keys) for group in groups], []
    for group, name in zip(groups, labels, strict=True):
        if not name or labels.count(name) > 1:
            name = group.runs[0].name + (f" and {len(group.runs) - 1} more" if group.runs[1:] else "")
        named.append(replace(group, name=name))
    return named
