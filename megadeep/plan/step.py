"""The events of one rank's step, counted from the description. Each pass is one bundle.

The step is taken to begin where all ranks have just learnt the gradient's norm. No GPU has work then and no
host is ahead, so one step is like the next, and one is enough to play.
"""

from collections.abc import Iterator
from typing import get_args

from megadeep.config.layout import REPLICAS
from megadeep.description.kernels import FP8_COPY_BYTES, FP8_COPY_LAUNCHES, moving
from megadeep.description.work import Exchange, bytes_sent
from megadeep.plan.contents import Contents
from megadeep.plan.events import (
    HOST_WAITS,
    MAIN_WAITS,
    SIDE_STREAM,
    SIDE_WAITS,
    Bundle,
    Collective,
    Event,
    HostCopy,
    Mark,
    RankTrace,
    Transfer,
    Wait,
    collective_of,
    events_of,
)
from megadeep.plan.parameters import HOLDERS, held_parameters, owned_parameters
from megadeep.plan.passes import PassBundles, message_bytes, reads_tokens, stage_bundles
from megadeep.plan.pools import PooledTraffic, pooled_parameters, pooled_traffic
from megadeep.plan.setting import Setting
from megadeep.plan.update import Bucket, rank_buckets, table_holders, update_work
from megadeep.schedules.orders import Kind


class RankStep:
    """The step of the first rank of one pipeline stage. The stage's other ranks do the same."""

    def __init__(self, setting: Setting, place: int, line: list[int], holders: tuple[list[int], int]) -> None:
        """`line` has one rank of each stage, and this is the one at `place`. `holders` is `table_holders`."""
        self.setting, self.place, self.line, self.rank = setting, place, line, line[place]
        self.contents = setting.shares[place].contents
        self.bundles, self.pooled = chunk_bundles(setting, self.contents, self.rank)
        self._buckets, self._unbucketed = rank_buckets(setting, place)
        self.before, self.after = self._before_passes(), self._after_passes(*holders)
        self._last_kind: Kind = "weights" if setting.schedule.defers_weights else "backward"
        chunks = range(len(self.contents))
        self._usual = {kind: [self._pass(kind, chunk) for chunk in chunks] for kind in get_args(Kind)}
        self._first = [self._pass("forward", chunk, self._awaiting_weights(chunk)) for chunk in chunks]
        self._last = [self._pass(self._last_kind, chunk, self._reducing(chunk)) for chunk in chunks]

    def trace(self, micro_batches: int) -> RankTrace:
        events, last = list(self.before), micro_batches - 1
        for kind, chunk, number in self.setting.schedule.order(self.place, micro_batches):
            if number == 0 and kind == "forward":
                events += self._first[chunk]
            elif number == last and kind == self._last_kind:
                events += self._last[chunk]
            else:
                events += self._usual[kind][chunk]
        return RankTrace(self.rank, [events + self.after])

    def _before_passes(self) -> list[Event]:
        """The update, and the start of the weights' all-gathers. Each leaves a mark for its first reader."""
        setting, layout = self.setting, self.setting.layout
        buckets = [bucket for chunk in self._buckets for bucket in chunk]
        update = update_work(
            self.contents, layout, setting.zero, setting.optimizer, setting.bf16, len(buckets)
        )
        events = [*events_of(update, layout, self.rank), *SIDE_WAITS]
        if setting.zero.offload:  # The state comes and goes at the same time. No pass is taken to hide that.
            owned = owned_parameters(self.contents, layout, setting.zero)
            events.insert(0, HostCopy(0, owned.read_by_update(setting.optimizer), True))
        for bucket in self._unbucketed:
            events += self._collectives("all-gather", bucket)
        events.append(Mark(SIDE_STREAM, len(buckets)))
        for number, bucket in enumerate(buckets):
            events += [*self._collectives("all-gather", bucket), Mark(SIDE_STREAM, number)]
        pooled = sum(pooled_parameters(self.contents, layout, setting.zero, axes).trained for axes in HOLDERS)
        events += events_of(
            moving("clear", 4 * (held_parameters(self.contents, layout).trained - pooled)), layout
        )
        if setting.fp8 and not (self.pooled and setting.zero.stage == 3):
            moved = FP8_COPY_BYTES * held_parameters(self.contents, layout).fp8
            events += events_of(
                2 * moving("FP8 copies", moved, FP8_COPY_LAUNCHES * (len(buckets) or 1)), layout
            )
        return [*events, *([Wait(0, len(buckets))] if setting.parallel.overlap else MAIN_WAITS)]

    def _after_passes(self, holders: list[int], table_bytes: int) -> list[Event]:
        late = [] if self.setting.parallel.overlap else [each for chunk in self._buckets for each in chunk]
        events: list[Event] = [Bundle(self.pooled[0].tail, 1)] if self.pooled else []
        events += SIDE_WAITS
        for bucket in late + self._unbucketed:
            events += self._collectives("reduce-scatter", bucket)
        events += MAIN_WAITS
        if self.place in holders:
            ranks, sent = (
                (*map(self.line.__getitem__, holders),),
                bytes_sent("all-reduce", table_bytes, len(holders)),
            )
            events.append(Collective(0, "all-reduce", "table", ranks, sent))
        return [*events, *HOST_WAITS]

    def _pass(self, kind: Kind, chunk: int, kernels: list[Event] | None = None) -> list[Event]:
        """A pass between the receive of its input and the send of its result."""
        events = kernels or [getattr(self.bundles[chunk], kind)]
        if kind == "weights":
            return events
        before, after = (self._transfers(kind, chunk, side) for side in (0, 1))
        if kind == "backward":
            return after + events + before
        return [*before, *HOST_WAITS * reads_tokens(self.setting.load, self.contents[chunk]), *events, *after]

    def _transfers(self, kind: Kind, chunk: int, side: int) -> list[Event]:
        """What a pass exchanges with the stage before (`side` 0) or the stage after (1)."""
        schedule, contents = self.setting.schedule, self.contents[chunk]
        if not (streams := contents.linked[side]):
            return []
        stage = schedule.stages_of(self.place)[chunk]
        peer = self.line[schedule.place_of(stage + 2 * side - 1)[0]]
        sends, size = (kind == "forward") == side, message_bytes(self.setting.load, contents, streams)
        return [Transfer(0, f"{kind} {stage + side}", peer, sends, size, prefetched=True)]

    def _awaiting_weights(self, chunk: int) -> list[Event]:
        """The kernels of a chunk's first forward pass, which waits for each bucket when it gets there."""
        events: list[Event] = []
        first = sum(map(len, self._buckets[:chunk]))
        for number, (_, piece) in enumerate(self._pieces("forward", chunk), first):
            events += [Wait(0, number), piece]
        return events

    def _reducing(self, chunk: int) -> list[Event]:
        """The kernels of a chunk's last pass, which sends off each bucket's gradients as it leaves them."""
        events: list[Event] = []
        for bucket, piece in reversed(list(self._pieces(self._last_kind, chunk))):
            events += [piece, *SIDE_WAITS, *self._collectives("reduce-scatter", bucket)]
        return events

    def _pieces(self, kind: Kind, chunk: int) -> Iterator[tuple[Bucket, Bundle]]:
        """Cuts a pass in proportion to its buckets' layers. Without overlap, it stays whole."""
        whole, layers = getattr(self.bundles[chunk], kind), self.contents[chunk].layers
        for bucket in self._buckets[chunk] * self.setting.parallel.overlap:
            yield bucket, Bundle().plus(whole, bucket.layers / layers)

    def _collectives(self, name: str, bucket: Bucket) -> list[Event]:
        """Those of the dense weights and of the experts share a stream, as they share the network."""
        layout, events = self.setting.layout, list[Event]()
        for axes, weights, gradients, summed in bucket.buffers:
            replicas, size = layout.size(*axes), weights if name == "all-gather" else gradients
            if (dividing := self.setting.zero.dividing(replicas)) > 1 and size:
                exchange = Exchange(name, axes, size, neighbours=dividing)
                events.append(collective_of(exchange, layout, self.rank, SIDE_STREAM))
            if dividing < replicas and summed and name == "reduce-scatter":
                copies = tuple(layout.members(self.rank, *axes)[::dividing])
                sent = bytes_sent("all-reduce", summed // dividing, len(copies))
                events.append(Collective(SIDE_STREAM, "all-reduce", f"copies {axes}", copies, sent))
        return events


def chunk_bundles(
    setting: Setting, chunks: tuple[Contents, ...], rank: int
) -> tuple[list[PassBundles], list[PooledTraffic]]:
    """The passes of a rank's chunks, slowed by their pooled buckets' traffic; and that traffic, if any."""
    bundles = [stage_bundles(setting, stage) for stage in chunks]
    if not setting.zero.pools_gradients(setting.layout.size(*REPLICAS)):
        return bundles, []
    layers, how = (
        sum(stage.layers for stage in chunks),
        (setting.schedule.defers_weights, setting.parallel.overlap),
    )
    pooled = [pooled_traffic(setting, stage, rank, layers) for stage in chunks]
    return [traffic.slowed(passes, *how) for traffic, passes in zip(pooled, bundles, strict=True)], pooled


def rank_steps(setting: Setting) -> list[RankStep]:
    line, holders = setting.layout.members(0, "pipeline"), table_holders(setting)
    return [RankStep(setting, place, line, holders) for place in range(len(line))]
