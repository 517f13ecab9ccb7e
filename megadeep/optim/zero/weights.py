"""Stage 3: a bucket's weights are gathered just ahead of each pass through it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from megadeep.ops.fp8.weights import BOTH, allocate
from megadeep.optim.memory import HeldMemory, slots_in
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.side_stream import Job, SideStream, Wait
from megadeep.parallel.shard import shaped
from megadeep.parallel.weight_copies import weight_copies


class PooledWeights:
    """Knows which bucket each place holds. Gathering is collective, so all replicas must ask alike."""

    def __init__(
        self,
        memory: Mapping[int | None, list[HeldMemory]],
        places: Sequence[int],
        replicas: ReplicaGroups,
        await_update: Callable[[int], object],
        device: torch.device,
    ) -> None:
        """`memory` and `places` are by bucket."""
        self.memory, self.places, self.replicas, self.await_update = memory, places, replicas, await_update
        self._streams = {place: SideStream(device) for place in places}
        self._holding: dict[int, int] = {}  # by place, as is the next
        self._arriving: dict[int, list[Wait]] = {}
        self._fp8 = [weight_copies(slots_in(memory.get(n, [])), pooled=True) for n in range(len(places))]
        self._uncast: dict[int, set[int]] = {}  # by place: the directions whose FP8 copies are still to make
        for place in self._streams:
            allocate(*(copies for copies, own in zip(self._fp8, places, strict=True) if own == place))

    def acquire(self, bucket: int, directions: Sequence[int] = BOTH) -> None:
        """Afterwards the bucket's parameters hold its weights, until another bucket takes their place.

        In FP8, so do their copies for these `directions`.
        """
        self._fetch(bucket)
        self._await(place := self.places[bucket])
        self._fp8[bucket].refresh(self._uncast[place].intersection(directions))
        self._uncast[place].difference_update(directions)

    def prefetch(self, bucket: int, in_use: int) -> None:
        if self.places[bucket] != self.places[in_use]:
            self._fetch(bucket)

    def refill(self) -> None:
        """Starts to gather the first bucket of each place, because the owned weights have changed."""
        self._holding = {}
        for place in self._streams:
            self._fetch(self.places.index(place))

    def finish(self) -> None:
        for bucket in self._holding.values():
            self.acquire(bucket)

    def show_owned(self) -> None:
        """Makes each parameter the flat part of it that this rank owns, which may be empty."""
        for held in (held for memory in self.memory.values() for held in memory):
            for slot, offset in held.buffer.slots:
                start, stop = (max(0, each - held.first) for each in (offset, offset + slot.numel))
                _parameter(slot).data = held.own_weights[start:stop]

    def show_places(self) -> None:
        """Undoes `show_owned`, as the passes need."""
        for held in (held for memory in self.memory.values() for held in memory):
            for slot, offset in held.buffer.slots:
                flat = held.weights[offset : offset + slot.numel]
                # Another dtype makes autograd forget the flat shape, which a user's copy may have shown it.
                _parameter(slot).data = flat.new_empty(0, dtype=torch.float64)
                _parameter(slot).data = shaped(flat, slot.shape, slot.shards[0].column_major)

    def _fetch(self, bucket: int) -> None:
        if self._holding.get(place := self.places[bucket]) == bucket:
            return
        self._await(place)
        self._holding[place], memory = bucket, self.memory.get(bucket, [])
        self._uncast[place] = set(BOTH)
        if any(held.placement.offload for held in memory):
            self._arriving[place] = [self._streams[place].run(self._upload(bucket, memory))]
        else:
            self._arriving[place] = [self.replicas.start_gather(held) for held in memory]

    def _upload(self, bucket: int, memory: list[HeldMemory]) -> Job:
        self.await_update(bucket)
        gathers = []
        for held in memory:
            own = held.weights.data.narrow(0, held.first, len(held.own_weights))
            gathers.append(self.replicas.start_gather(held, own.copy_(held.own_weights, non_blocking=True)))
        yield from gathers

    def _await(self, place: int) -> None:
        for wait in self._arriving.pop(place, ()):
            wait()


def _parameter(slot: Any) -> Any:
    return getattr(slot.module, slot.attribute)
