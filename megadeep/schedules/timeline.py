"""Simulates a schedule: computes when each pass runs, given how long the passes take."""

from collections.abc import Sequence
from typing import NamedTuple

from megadeep.schedules.orders import Pass
from megadeep.schedules.schedule import Schedule


class StageTimes(NamedTuple):
    """What one micro-batch costs on one stage, in any one unit."""

    forward: float
    backward: float  # without `weights`
    weights: float = 0.0  # the weights' gradients; part of the backward pass unless they are deferred


class Timed(NamedTuple):
    what: Pass
    start: float
    end: float


def neighbour(schedule: Schedule, stage: int, what: Pass, sign: int) -> int | None:
    """Returns the stage that receives a pass's result (`sign` 1) or sends its input (-1), if any."""
    other = stage + (sign if what.kind == "forward" else -sign)
    return other if what.kind != "weights" and 0 <= other < schedule.stages else None


def play(
    schedule: Schedule, orders: Sequence[Sequence[Pass]], times: Sequence[StageTimes], transfer: float = 0.0
) -> list[list[Timed]]:
    """Simulates a step, and returns each rank's passes with their start and end times.

    A pass starts as soon as its rank is free and its input has arrived. `times` has one entry for each stage.
    A transfer between ranks takes `transfer`, and delays only the pass that needs it.
    """
    if not schedule.defers_weights:
        times = [StageTimes(forward, backward + weights) for forward, backward, weights in times]
    timelines: list[list[Timed]] = [[] for _ in orders]
    arrivals: dict[tuple[str, int, int], float] = {}
    woken = set(range(schedule.ranks))
    while woken:
        rank = woken.pop()
        order, timeline, stages = orders[rank], timelines[rank], schedule.stages_of(rank)
        while len(timeline) < len(order):
            kind, chunk, micro_batch = what = order[len(timeline)]
            stage, start = stages[chunk], timeline[-1].end if timeline else 0.0
            if neighbour(schedule, stage, what, -1) is not None:
                if (kind, stage, micro_batch) not in arrivals:
                    break
                start = max(start, arrivals.pop((kind, stage, micro_batch)))
            timeline.append(Timed(what, start, end := start + getattr(times[stage], kind)))
            if (onward := neighbour(schedule, stage, what, 1)) is not None:
                woken.add(receiver := schedule.place_of(onward)[0])
                arrivals[kind, onward, micro_batch] = end + transfer * (receiver != rank)
    assert list(map(len, timelines)) == list(map(len, orders)), f"under {schedule}, ranks wait for each other"
    return timelines


def step_time(
    schedule: Schedule, micro_batches: int, times: Sequence[StageTimes], transfer: float = 0.0
) -> float:
    """Returns the time from the start of a step's first pass to the end of its last, over all ranks."""
    orders = [schedule.order(rank, micro_batches) for rank in range(schedule.ranks)]
    return max(timeline[-1].end for timeline in play(schedule, orders, times, transfer))


def bubble(
    schedule: Schedule, micro_batches: int, times: Sequence[StageTimes], transfer: float = 0.0
) -> float:
    """The share of `step_time` that the busiest rank spends waiting."""
    busy = max(sum(sum(times[stage]) for stage in schedule.stages_of(rank)) for rank in range(schedule.ranks))
    return max(0.0, 1 - micro_batches * busy / step_time(schedule, micro_batches, times, transfer))
