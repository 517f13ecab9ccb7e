"""Finds the models of about equal size among the runs, to draw their final loss against depth."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from megadeep.report.groups import Group, Spread, label, split, telling_keys

CLOSE = 1.25  # The largest model of a size has at most this many times the parameters of the smallest.
_SHAPE = (
    *("model.layers", "model.encoder_layers", "model.hidden", "model.heads", "model.kv_heads"),
    *("model.head_dim", "model.ffn_hidden", "model.ffn_ratio"),
)
_RATE = ("optimizer.lr", "optimizer.min_lr")
# The defaults of these follow the shape, and a study at equal time gives each shape a length of its own.
_MAY_FOLLOW_SHAPE = (
    *("train.tokens", "train.steps", "data.seq_len", "train.global_batch"),
    *("optimizer.warmup_steps", "optimizer.base_hidden"),
)


class Point(NamedTuple):
    """One shape, at its best learning rate."""

    group: Group
    loss: Spread
    rates: list[float]  # all that were tried, ascending

    @property
    def depth(self) -> int:
        settings = self.group.runs[0].settings
        return int(settings["model.layers"] + settings["model.encoder_layers"])

    @property
    def parameters(self) -> int:
        return self.group.finished[0].parameters or 0

    @property
    def rate(self) -> float:
        return _rate(self.group)


class Size(NamedTuple):
    """Shapes with about the same number of parameters. Each line has the same other settings throughout."""

    lines: dict[str, list[Point]]  # by name, with the shallowest first
    following: list[str]  # the other settings that differ between the shapes

    @property
    def points(self) -> list[Point]:
        return [point for line in self.lines.values() for point in line]


def equal_sizes(groups: Sequence[Group]) -> list[Size]:
    """Returns each size that was trained at two depths or more, with the smallest first."""
    tried = [group for group in groups if group.maths and (group.loss or group.is_unstable)]
    points: list[tuple[dict[str, str], Point]] = []
    for shared, line in _lines(tried):
        for rates in split(line, _shape):
            best = min(rates, key=lambda group: group.rank)
            if best.loss and best.finished[0].parameters:
                points.append((shared, Point(best, best.loss, sorted(set(map(_rate, rates))))))
    sizes = []
    for alike in split(points, lambda each: each[1].group.yardstick):
        for close in _close_in_size(sorted(alike, key=lambda each: each[1].parameters)):
            if len({point.depth for _, point in close}) > 1:
                sizes.append(_size(close))
    return sizes


def at_best_rates(groups: Sequence[Group]) -> list[Group]:
    """Leaves out each group that the same settings beat at another learning rate."""

    def others(group: Group) -> Hashable:
        return frozenset(each for each in group.maths.items() if each[0] not in _RATE) or group

    best = {min(rates, key=lambda group: group.rank) for rates in split(groups, others)}
    return [group for group in groups if group in best]


def _lines(groups: Sequence[Group]) -> list[tuple[dict[str, str], list[Group]]]:
    """Splits the groups by their settings other than shape and rate. Each part comes with those."""

    def shared(group: Group) -> dict[str, str]:
        free = (*_SHAPE, *_RATE, *_MAY_FOLLOW_SHAPE)
        return {key: value for key, value in group.maths.items() if key not in free}

    lines = [
        (shared(each[0]), each) for each in split(groups, lambda group: frozenset(shared(group).items()))
    ]
    for key in _MAY_FOLLOW_SHAPE:
        finer = []
        for settings, line in lines:
            parts = split(line, lambda group: group.maths.get(key))  # noqa: B023
            shapes_in_parts = sum(len(split(part, _shape)) for part in parts)
            if len(parts) > 1 and shapes_in_parts == len(split(line, _shape)):  # Each shape has one value.
                finer.append((settings, line))
            else:
                finer += [(settings | {key: part[0].maths.get(key, "")}, part) for part in parts]
        lines = finer
    return lines


def _close_in_size(points: list[tuple[dict[str, str], Point]]) -> list[list[tuple[dict[str, str], Point]]]:
    """Cuts the points, which ascend in size, at their widest gaps until each part is of one size."""
    counts = [point.parameters for _, point in points]
    if counts[-1] <= CLOSE * counts[0]:
        return [points]
    gaps = [larger / smaller for smaller, larger in pairwise(counts)]
    cut = gaps.index(max(gaps)) + 1
    return [*_close_in_size(points[:cut]), *_close_in_size(points[cut:])]


def _size(points: list[tuple[dict[str, str], Point]]) -> Size:
    parts = split(points, lambda each: frozenset(each[0].items()))
    keys = telling_keys([part[0][0] for part in parts])
    lines = {
        label(part[0][0], keys): sorted(
            (point for _, point in part), key=lambda each: (each.depth, each.loss)
        )
        for part in sorted(parts, key=lambda part: label(part[0][0], keys))
    }
    differs = (
        key
        for key in _MAY_FOLLOW_SHAPE
        if key not in keys and len({point.group.maths.get(key) for _, point in points}) > 1
    )
    return Size(lines, list(differs))


def _shape(group: Group) -> tuple[str | None, ...]:
    return tuple(map(group.maths.get, _SHAPE))


def _rate(group: Group) -> float:
    return float(group.runs[0].settings["optimizer.lr"])
