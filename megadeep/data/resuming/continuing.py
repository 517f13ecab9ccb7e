"""Builds the data schedule of a resumed run, and the log lines that say what has changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from megadeep.data.resuming.carrying import Carried, carry, refuse_trained
from megadeep.data.sampling.order import Ranges, TrainOrder
from megadeep.data.sampling.schedule import DataSchedule
from megadeep.data.tasks.span import Task
from megadeep.errors import UserError

_NAMES_SHOWN = 3


class Continued(NamedTuple):
    schedule: DataSchedule
    notices: Sequence[str] = ()
    repeats: Sequence[str] = ()
    """The notices about text that a new data.seq_len repeats. They are not among the others."""


def continued_schedule(
    saved: DataSchedule,
    position: int,
    skipped: Ranges,
    fresh: DataSchedule,
    tasks: Sequence[Task],
    separate: Sequence[Task],
) -> Continued:
    """Returns the schedule that continues `saved` from sample `position`, and notices for the log.

    `fresh` is the schedule that a new run on `tasks` would have. `separate` are the new validation shards.
    """
    old = [*TrainOrder(saved).positions(position, skipped), *saved.absent]
    carried = carry(old, fresh, tasks, reseed=saved.seed != fresh.seed)
    refuse_trained(old, carried.absent, separate)
    shards = zip(carried.shards, tasks, strict=True)
    if carried.less_validation and all(task.slots - shard.cut <= task.overlap for shard, task in shards):
        raise UserError(
            f"data.valid={fresh.shards[0].valid_share}: the end of {_some(carried.less_validation)} is now "
            "text that the run has trained on. Set data.valid to the path of separate data, or to 0"
        )
    schedule = replace(fresh, start=position, shards=tuple(carried.shards), absent=tuple(carried.absent))
    if not schedule.deals_like(saved):
        repeats = [
            f"the new data.seq_len cuts {names} anew, so its epoch starts again: "
            f"{share} of that data has been read already, and will repeat"
            for names, share in _by_pool(carried.repeated, schedule, tasks)
        ]
        return Continued(schedule, list(_notices(carried, schedule, tasks)), repeats)
    # The same order goes on, as if the run had never stopped. Only what describes the files is renewed.
    renewed = (
        replace(now, epoch=was.epoch, decks=was.decks, read=was.read, trained=was.trained)
        for was, now in zip(saved.shards, carried.shards, strict=True)
    )
    return Continued(replace(saved, shards=tuple(renewed)))


def _notices(carried: Carried, schedule: DataSchedule, tasks: Sequence[Task]) -> Iterator[str]:
    yield f"the data or its order has changed; from sample {schedule.start:,}, each source keeps its position"
    if carried.new:
        yield f"this data is new or was edited, so it is read from the beginning: {_some(carried.new)}"
    if carried.rearranged:
        yield (
            "text that was read will repeat, because this data holds the same files in another arrangement: "
            + _some(carried.rearranged)
        )
    if carried.grown:
        yield f"the text that was appended to this data joins the current epoch: {_some(carried.grown)}"
    if carried.less_validation:
        yield (
            "less than data.valid is set aside, because the rest of that share has been trained on: "
            + _some(carried.less_validation)
        )
    for names, share in _by_pool(carried.passed_over, schedule, tasks):
        yield f"the new data.seq_len leaves {share} of {names} unread until its next epoch"


def _by_pool(
    slots: Sequence[int], schedule: DataSchedule, tasks: Sequence[Task]
) -> Iterator[tuple[str, str]]:
    """Sums a count of slots for each shard by pool. Yields the names and the share of each that has any."""
    for start, stop in pairwise(accumulate((pool.shards for pool in schedule.pools), initial=0)):
        if count := sum(slots[start:stop]):
            share = count / sum(shard.cut for shard in schedule.shards[start:stop])
            yield _some([task.corpus.name for task in tasks[start:stop]]), _percent(share)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
