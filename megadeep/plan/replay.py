"""Plays the ranks' events together on the modelled cluster. It is the one account of what overlaps what.

A host launches its events one after another, and may run ahead of its GPU. Each stream has a clock of its
own. An event starts when it has been launched, its stream is free, and its other ranks have reached it. All
streams share one GPU, which runs one kernel at a time in the order of their launches. But while a side
stream waits for a transfer, later kernels pass it, and its own count as if they had run at their launch. That
is not done for attention's lanes, whose long kernels would then fill the time before their keys arrive.

The ranks are generators, and one yields while it needs a time that another has yet to work out. That is only
the order of the arithmetic, and moves no clock. It cannot stall on a real step, whose calls are so ordered
that all may block (see schedules/transfers.py).
"""

from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from megadeep.errors import RunError
from megadeep.plan import pricing
from megadeep.plan.events import (
    HOST_WAITS,
    Bundle,
    Collective,
    Event,
    Graph,
    HostCollective,
    HostCopy,
    Launch,
    Mark,
    RankTrace,
    Synchronise,
    Transfer,
    Wait,
)
from megadeep.plan.hardware import LAUNCHES_AHEAD, Hardware, gloo_seconds


def step_seconds(traces: Sequence[RankTrace], hardware: Hardware) -> float:
    """The time of the last step. A rank that has no trace is always ready, and its transfers take no time."""
    cluster = _Cluster({trace.rank for trace in traces}, hardware)
    ranks = [_Rank(trace.rank, cluster) for trace in traces]
    running = [rank.play_steps(trace.steps) for rank, trace in zip(ranks, traces, strict=True)]
    while running:
        before = cluster.posts, len(running)
        # Turning round each time follows a pipeline's forward and backward passes alike.
        running = [each for each in running if not next(each, True)][::-1]
        if (cluster.posts, len(running)) == before:
            raise RunError("the ranks' traces wait for each other: this job would hang on NCCL")
    # All ranks meet at the end of a step, so the last to end it sets the pace.
    return max(rank.step_ends[-1] for rank in ranks) - max(rank.step_ends[-2] for rank in ranks)


def bundled(events: list[Event], hardware: Hardware) -> Bundle:
    """Sums up events that wait for no other stage, by playing them with all launched beforehand.

    If the host waits among them, they are played from one wait to the same wait in the next layer instead.
    """
    graph = Graph(events)
    launches = sum(pricing.host_seconds(event, hardware) for event in events) / hardware.launch
    if waits := [number + 1 for number, event in enumerate(events) if type(event) is Synchronise]:
        turned = events[waits[0] :] + events[: waits[0]]
        return Bundle(step_seconds([RankTrace(0, [turned])], hardware), round(launches), waits=True)
    seconds = step_seconds([RankTrace(0, [[graph, *HOST_WAITS]])], hardware)
    return Bundle(seconds - pricing.host_seconds(graph, hardware), round(launches))


class _Cluster:
    """Where ranks post the times at which they reach a collective or a transfer."""

    def __init__(self, ranks: set[int], hardware: Hardware) -> None:
        self.ranks, self.hardware, self.posts = ranks, hardware, 0
        self.posted: dict[tuple[Any, ...], deque[float]] = defaultdict(deque)  # by writer, reader and purpose


class _Rank:
    def __init__(self, rank: int, cluster: _Cluster) -> None:
        self.rank, self.cluster, self.host, self.step_ends = rank, cluster, 0.0, [0.0]
        self.clocks: dict[int, float] = defaultdict(float)  # by stream
        self.marks: dict[int, float] = {}
        self.busy_until = 0.0  # with the kernels of any stream
        self.lanes: set[int] = set()  # the streams that have run attention
        self.copies_until = [0.0, 0.0]  # to the host, and to the GPU
        # The kernels so far, and the number and end of those that may hold up the host.
        self.launched = 0.0
        self.queued: deque[tuple[float, float]] = deque()
        self._links: dict[Transfer, tuple[deque[float], deque[float], float]] = {}
        self._others: dict[str, list[int]] = {}  # by group: its other members that have a trace

    def play_steps(self, steps: list[list[Event]]) -> Iterator[None]:
        for events in steps:
            yield from self._play(events, self.cluster.hardware.launch)
            self.step_ends.append(self.host)

    def _play(self, events: list[Any], per_launch: float) -> Iterator[None]:
        """The host takes `per_launch` seconds for each launch."""
        clocks, marks, cluster = self.clocks, self.marks, self.cluster
        for event in events:
            kind = type(event)
            if kind is Bundle:
                self._launch(0, event.seconds, event.launches, per_launch)
                if event.waits:
                    self.host = clocks[0]
            elif kind is Transfer:
                self.host += per_launch
                if event.peer not in cluster.ranks:
                    continue
                own, theirs, seconds = self._links.get(event) or self._link(event)
                stream, _, _, sends, _, prefetched = event
                now = max(clocks[stream], self.host)
                if sends or not prefetched:
                    own.append(now)
                    cluster.posts += 1
                if not (sends and prefetched):
                    while not theirs:
                        yield
                    clocks[stream] = max(now + seconds * (not prefetched), theirs.popleft() + seconds)
            elif kind is Launch:
                if event.kernel.kind == "attention":
                    self.lanes.add(event.stream)
                self._launch(
                    event.stream, pricing.kernel_seconds(event.kernel, cluster.hardware), 1, per_launch
                )
            elif kind is Mark:
                marks[event.mark] = max(clocks[event.stream], self.host)
            elif kind is Wait:
                clocks[event.stream] = max(clocks[event.stream], marks[event.mark])
            elif kind is Collective:
                self.host += per_launch
                start = yield from self._meet(event, max(clocks[event.stream], self.host))
                clocks[event.stream] = start + pricing.collective_seconds(event, cluster.hardware)
            elif kind is HostCopy:
                self.host += per_launch
                start = max(clocks[event.stream], self.host, self.copies_until[event.to_gpu])
                end = start + cluster.hardware.host_copy_seconds(event.size, event.to_gpu)
                clocks[event.stream] = self.copies_until[event.to_gpu] = end
            elif kind is Graph:
                self.host += pricing.host_seconds(event, cluster.hardware)
                yield from self._play(event.events, 0.0)
            elif kind is Synchronise:
                self.host = max(self.host, *(marks[mark] for mark in event.marks))
            else:
                start = yield from self._meet(event, self.host)
                self.host = start + gloo_seconds(len(event.ranks))

    def _launch(self, stream: int, seconds: float, launches: float, per_launch: float) -> None:
        """Runs equal kernels. The host waits while too many have yet to end."""
        if not launches:
            return
        queued, each = self.queued, seconds / launches
        free = max(self.busy_until, self.host + per_launch)
        start = max(self.clocks[stream], free)
        if launches > 1:
            queued.append((self.launched + 1, start + each))
        self.launched += launches
        host, must_have_ended = self.host + launches * per_launch, self.launched - LAUNCHES_AHEAD
        while per_launch and queued and queued[0][0] <= must_have_ended:
            number, end = queued.popleft()
            host = max(host, end + per_launch * min(launches, must_have_ended - number + 1))
        self.host = host
        self.clocks[stream] = end = max(start + seconds, host + each)
        self.busy_until = free + seconds if stream and stream not in self.lanes else end
        queued.append((self.launched, end))

    def _meet(self, event: Collective | HostCollective, now: float) -> Generator[None, None, float]:
        """Returns the time at which the last member arrives."""
        cluster, purpose = self.cluster, (event.group, type(event))
        if (others := self._others.get(event.group)) is None:
            others = self._others[event.group] = list(cluster.ranks.intersection(event.ranks) - {self.rank})
        for other in others:
            cluster.posted[self.rank, other, purpose].append(now)
            cluster.posts += 1
        for other in others:
            while not (theirs := cluster.posted[other, self.rank, purpose]):
                yield
            now = max(now, theirs.popleft())
        return now

    def _link(self, event: Transfer) -> tuple[deque[float], deque[float], float]:
        """Returns where this end of a transfer posts, where the other end does, and the time on the wire."""
        posted, (_, group, peer, sends, *_) = self.cluster.posted, event
        own, theirs = posted[self.rank, peer, group, sends], posted[peer, self.rank, group, not sends]
        self._links[event] = own, theirs, pricing.transfer_seconds(event, self.rank, self.cluster.hardware)
        return self._links[event]
