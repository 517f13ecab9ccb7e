"""Places a rank's sends and receives among its passes, in an order that cannot deadlock.

NCCL matches transfers by their order alone, and a call may block until the peer makes the matching call. That
happens when a pair first connects, or when a kernel is first loaded or memory is freed while a transfer is
pending.

So all ranks simulate the same step with made-up pass times, and start their transfers in the order of that
simulation. Both ranks of the earliest unfinished transfer then always reach it, even if every call blocks,
and however long the passes really take.
"""

from collections.abc import Sequence
from typing import NamedTuple

from megadeep.schedules.orders import Pass
from megadeep.schedules.schedule import Schedule
from megadeep.schedules.timeline import StageTimes, neighbour, play

# The most blocks that NCCL may launch for a transfer. Each holds an SM while a receive waits for its sender.
TRANSFER_CTAS = 4
# Whole numbers, so that ties are exact. A transfer that took no time would begin only when it is needed.
_IMAGINED_TIMES, _IMAGINED_TRANSFER = StageTimes(forward=10, backward=12, weights=8), 1


class Transfer(NamedTuple):
    """One pass's result, on its way to the pass that reads it. The two may be on the same pipeline rank."""

    sender: int
    source: Pass
    receiver: int
    target: Pass


Program = list[Pass | Transfer]


def training_program(schedule: Schedule, rank: int, micro_batches: int) -> Program:
    return _program(schedule, rank, [schedule.order(each, micro_batches) for each in range(schedule.ranks)])


def evaluation_program(schedule: Schedule, rank: int, micro_batches: int) -> Program:
    orders = [schedule.forward_order(each, micro_batches) for each in range(schedule.ranks)]
    return _program(schedule, rank, orders)


def _program(schedule: Schedule, rank: int, orders: Sequence[Sequence[Pass]]) -> Program:
    """Returns a rank's passes and transfers in order.

    A send starts when its pass ends. The matching receive is posted before the pass that the receiver is
    running at that moment of the simulation.
    """
    timelines = play(schedule, orders, [_IMAGINED_TIMES] * schedule.stages, _IMAGINED_TRANSFER)
    events: list[tuple[float, int, Pass | Transfer]] = [(end, -1, what) for what, _, end in timelines[rank]]
    for sender in {rank, (rank - 1) % schedule.ranks, (rank + 1) % schedule.ranks}:
        stages = schedule.stages_of(sender)
        for source, _, end in timelines[sender]:
            if (onward := neighbour(schedule, stages[source.chunk], source, 1)) is not None:
                receiver, chunk = schedule.place_of(onward)
                if rank in (sender, receiver):
                    transfer = Transfer(sender, source, receiver, source._replace(chunk=chunk))
                    events.append((end, sender, transfer))
    return [event for _, _, event in sorted(events, key=lambda event: event[:2])]
