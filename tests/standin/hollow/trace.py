"""What a rank's host asks of its GPU, in order. Streams and marks are numbers; stream 0 is the default."""

from functools import cache
from itertools import count
from typing import NamedTuple


class Kernel(NamedTuple):
    name: str
    place: str  # in the source
    kind: str  # gemm, attention, norm (the fused op) or other
    moved: int  # bytes read and written
    flops: float = 0
    width: int = 0  # a GEMM's shortest side, or a head's width
    bf16: bool = True
    vectorised: bool = True
    row_length: int = 0  # of the largest operand, along its memory


class Launch(NamedTuple):
    stream: int
    kernel: Kernel
    label: str  # the innermost of the profile's labels


class Collective(NamedTuple):
    stream: int
    name: str
    group: str
    ranks: tuple[int, ...]
    sent: int  # bytes that leave this rank, with ring algorithms


class Transfer(NamedTuple):
    stream: int
    group: str
    peer: int  # its rank in the job
    sends: bool
    size: int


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
    """Over gloo."""

    name: str
    group: str
    ranks: tuple[int, ...]


class Graph(NamedTuple):
    """One launch, of all these."""

    events: list


class RankTrace(NamedTuple):
    rank: int
    steps: list[list]  # of events; the last step is like all that would follow
    peak_memory: int = 0  # in that step, of tensors alone
    parameters: int = 0


class Trace:
    def __init__(self):
        self.events, self.labels = [], [""]
        self.stream, self.streams = 0, 1
        self.capturing, self.captures = False, 0
        self.new_mark = count().__next__
        self._launch = cache(Launch)  # Of a million launches, only some hundreds differ.

    def new_stream(self):
        self.streams += 1
        return self.streams - 1

    def launch(self, kernel):
        self.events.append(self._launch(self.stream, kernel, self.labels[-1]))

    def mark(self, stream):
        self.events.append(Mark(stream, mark := self.new_mark()))
        return mark

    def wait(self, stream, mark):
        self.events.append(Wait(stream, mark))

    def synchronise(self, name, marks=None):
        """By default, with the current stream."""
        if self.capturing:
            raise RuntimeError(f"{name} synchronises, which a CUDA graph's capture does not permit")
        self.events.append(Synchronise(tuple(marks or [self.mark(self.stream)]), name))

    def take(self):
        events, self.events = self.events, []
        return events


def flattened(events):
    for event in events:
        yield from event.events if type(event) is Graph else (event,)
