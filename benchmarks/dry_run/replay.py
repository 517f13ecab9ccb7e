"""The ranks' traces, played together on the modelled cluster.

Each host and each stream is a generator with its own clock. It yields while it lacks a time that another
has yet to reach.
"""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from megadeep.errors import RunError
from megadeep.plan import hardware
from tests.standin.hollow.trace import (
    Collective,
    Graph,
    HostCollective,
    Kernel,
    Launch,
    Mark,
    RankTrace,
    Synchronise,
    Transfer,
    Wait,
)


@functools.cache
def kernel_seconds(kernel: Kernel) -> float:
    if kernel.kind in ("gemm", "attention"):
        seconds = hardware.gemm_seconds if kernel.kind == "gemm" else hardware.attention_seconds
        return seconds(kernel.flops, kernel.moved, kernel.width, kernel.bf16)
    return hardware.memory_seconds(kernel.moved, kernel.vectorised)


@functools.cache
def collective_seconds(name: str, sent: int, ranks: tuple[int, ...], per_node: int) -> float:
    seconds = hardware.all_to_all_seconds if name == "all-to-all" else hardware.ring_seconds
    return seconds(sent, len(ranks), min(Counter(rank // per_node for rank in ranks).values()))


def host_seconds(event: tuple) -> float:
    if type(event) is Graph:
        return hardware.graph_seconds(sum(type(node) not in (Mark, Wait) for node in event.events))
    return hardware.HOST_SECONDS_PER_LAUNCH * (type(event) in (Launch, Collective, Transfer))


def step_seconds(traces: list[RankTrace], per_node: int) -> float:
    """Of the last step. A rank that has no trace is always ready, and its transfers take no time."""
    return _Replay(traces, per_node).run()


class _Replay:
    def __init__(self, traces: list[RankTrace], per_node: int) -> None:
        self.ranks, self.per_node = {trace.rank for trace in traces}, per_node
        self.times: dict[tuple, float] = {}  # of marks, and of arrivals at transfers and collectives
        self.numbers: Counter[tuple] = Counter()
        self.step_ends: dict[int, list[float]] = defaultdict(lambda: [0.0])
        self.issued = 0
        self.running = [self._host(trace) for trace in traces]

    def run(self) -> float:
        progress, stalled = None, 0
        while self.running:
            for runner in list(self.running):
                if next(runner, True):
                    self.running.remove(runner)
            before, progress = progress, (self.issued, len(self.times), len(self.running))
            if (stalled := stalled + 1 if progress == before else 0) > 2:
                raise RunError("the ranks' traces wait for each other: this job would hang on NCCL")
        # All ranks meet at the end of a step, so the last to end it sets the pace.
        return max(ends[-1] for ends in self.step_ends.values()) - max(e[-2] for e in self.step_ends.values())

    def _host(self, trace: RankTrace) -> Iterator[None]:
        rank, now, queues = trace.rank, 0.0, {}
        launched, ends = 0, []  # of the default stream's own kernels
        for events in trace.steps:
            for event in events:
                kind = type(event)
                if kind is Synchronise:
                    for mark in event.marks:
                        now = max(now, (yield from self._time_of((rank, mark))))
                elif kind is HostCollective:
                    now = yield from self._meet(rank, ("gloo", event.group), event.ranks, now)
                    now += hardware.gloo_seconds(len(event.ranks))
                else:
                    if kind is Launch and event.stream == 0 and launched >= hardware.LAUNCHES_AHEAD:
                        while len(ends) <= launched - hardware.LAUNCHES_AHEAD:
                            yield
                        now = max(now, ends[launched - hardware.LAUNCHES_AHEAD])
                    now += host_seconds(event)
                    for queued in event.events if kind is Graph else (event,):
                        if (stream := queued.stream) not in queues:
                            queues[stream] = deque()
                            self.running.append(self._stream(rank, queues[stream], [] if stream else ends))
                        queues[stream].append((now, queued))
                        launched += type(queued) is Launch and stream == 0
                        self.issued += 1
            self.step_ends[rank].append(now)
        for queue in queues.values():
            queue.append((now, None))

    def _stream(self, rank: int, queue: deque, kernel_ends: list[float]) -> Iterator[None]:
        now = 0.0
        while True:
            while not queue:
                yield
            issued, event = queue.popleft()
            now, kind = max(now, issued), type(event)
            if kind is Launch:
                kernel_ends.append(now := now + kernel_seconds(event.kernel))
            elif kind is Mark:
                self.times[rank, event.mark] = now
            elif kind is Wait:
                now = max(now, (yield from self._time_of((rank, event.mark))))
            elif kind is Collective:
                now = yield from self._meet(rank, event.group, event.ranks, now)
                now += collective_seconds(event.name, event.sent, event.ranks, self.per_node)
            elif kind is Transfer:
                now = yield from self._transfer(rank, event, now)
            else:
                return

    def _time_of(self, key: tuple):
        while key not in self.times:
            yield
        return self.times[key]

    def _numbered(self, *key) -> tuple:
        self.numbers[key] += 1
        return *key, self.numbers[key]

    def _meet(self, rank: int, group, members: tuple[int, ...], now: float):
        """When the last member has arrived."""
        _, _, number = key = self._numbered(rank, group)
        self.times[key] = now
        for member in self.ranks.intersection(members):
            now = max(now, (yield from self._time_of((member, group, number))))
        return now

    def _transfer(self, rank: int, event: Transfer, now: float):
        """It begins when both ends have posted it."""
        if event.peer not in self.ranks:
            return now
        *_, number = key = self._numbered(rank, event.peer, event.group, event.sends)
        self.times[key] = now
        now = max(now, (yield from self._time_of((event.peer, rank, event.group, not event.sends, number))))
        return now + hardware.transfer_seconds(
            event.size, rank // self.per_node == event.peer // self.per_node
        )
