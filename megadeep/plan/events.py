"""What a rank's host asks of its GPU, in order. `plan` counts these events, and the dry run traces them.

Streams and marks are numbers. Stream 0 is the default stream, on which the passes run.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from megadeep.config.layout import Layout
from megadeep.description.work import Arrival, Exchange, HostWait, Kernel, Work

SIDE_STREAM = 1  # `plan` puts the collectives that run beside kernels here


class Launch(NamedTuple):
    stream: int
    kernel: Kernel
    label: str = ""  # the innermost of the profile's labels


class Bundle(NamedTuple):
    """Many launches on the default stream, timed beforehand. `plan` makes one of a whole pass."""

    seconds: float = 0.0  # of the GPU, if it never waits for the host
    launches: float = 0.0
    waits: bool = False  # The host waits for the GPU within it, and `seconds` has the idle time that follows.

    def plus(self, other: "Bundle", times: float = 1) -> "Bundle":
        seconds, launches = self.seconds + times * other.seconds, self.launches + times * other.launches
        return Bundle(seconds, launches, self.waits or other.waits)


class Collective(NamedTuple):
    stream: int
    name: str
    group: str
    ranks: tuple[int, ...]
    sent: int  # bytes that leave this rank, with ring algorithms


class Transfer(NamedTuple):
    """A send or a receive. Those of one group and direction pair up in their order."""

    stream: int
    group: str
    peer: int  # its rank in the job
    sends: bool
    size: int
    # The receive is taken to have been posted early. So only the receiver's stream waits, for the arrival.
    prefetched: bool = False


class HostCopy(NamedTuple):
    """A copy between pinned host memory and the GPU. It runs beside kernels, and beside one the other way."""

    stream: int
    size: int
    to_gpu: bool


class Mark(NamedTuple):
    """A CUDA event is recorded."""

    stream: int
    mark: int


class Wait(NamedTuple):
    """A stream waits for a mark."""

    stream: int
    mark: int


class Synchronise(NamedTuple):
    """The host waits for marks."""

    marks: tuple[int, ...]
    name: str


class HostCollective(NamedTuple):
    """A collective between the hosts, over gloo."""

    name: str
    group: str
    ranks: tuple[int, ...]


class Graph(NamedTuple):
    """One launch of a CUDA graph, which holds all these events."""

    events: list[Any]


Event = (
    Launch | Bundle | Collective | Transfer | HostCopy | Mark | Wait | Synchronise | HostCollective | Graph
)

# Mark -1 is used again and again: a wait takes the latest record of its mark, as in CUDA.
SIDE_WAITS: tuple[Event, ...] = Mark(0, -1), Wait(SIDE_STREAM, -1)  # for what the default stream has so far
MAIN_WAITS: tuple[Event, ...] = Mark(SIDE_STREAM, -1), Wait(0, -1)  # the other way round
HOST_WAITS: tuple[Event, ...] = Mark(0, -1), Synchronise((-1,), "the end")


class RankTrace(NamedTuple):
    rank: int
    steps: list[list[Event]]  # The last step is like all that would follow.


def flattened(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield from event.events if type(event) is Graph else (event,)


def events_of(work: Work, layout: Layout, rank: int = 0) -> list[Event]:
    """Turns described work into the events of one rank."""
    events: list[Event] = []
    for each in work:
        if isinstance(each, Kernel):
            events.append(Launch(0, each))
            continue
        if isinstance(each, HostWait):
            events += [Mark(0, -1), Synchronise((-1,), each.reason)]
            continue
        if isinstance(each, Arrival):
            events.append(Wait(0, each.ticket))
            continue
        beside = [Launch(0, kernel) for kernel in each.beside]
        if each.members(layout) == 1:
            events += beside
        elif each.ticket is not None:
            events += [
                *SIDE_WAITS,
                collective_of(each, layout, rank, SIDE_STREAM),
                Mark(SIDE_STREAM, each.ticket),
            ]
        elif beside:
            events += [*SIDE_WAITS, collective_of(each, layout, rank, SIDE_STREAM), *beside, *MAIN_WAITS]
        else:
            events.append(collective_of(each, layout, rank, 0))
    return events


@lru_cache(4096)
def collective_of(exchange: Exchange, layout: Layout, rank: int, stream: int) -> Collective:
    ranks = tuple(layout.members(rank, *exchange.axes)[: exchange.neighbours])
    return Collective(stream, exchange.name, " ".join(exchange.axes), ranks, exchange.sent(layout))
