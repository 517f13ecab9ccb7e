"""Stage 2: after each backward pass, a bucket's gradients join the sums that the ranks own."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megadeep.optim.buffers import squared_norm
from megadeep.optim.memory import FlatMemory
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.side_stream import Job, SideStream, Wait


class PooledGradients:
    """A place holds zeros whenever no bucket has it."""

    def __init__(
        self,
        memory: Mapping[int | None, list[FlatMemory]],
        places: Sequence[int],
        replicas: ReplicaGroups,
        device: torch.device,
    ) -> None:
        """`memory` and `places` are by bucket."""
        self.memory, self.places, self.replicas = memory, places, replicas
        self._streams = {place: SideStream(device) for place in sorted(set(places))}
        self._freed: dict[int, Wait] = {}  # by place
        self._fetched: dict[FlatMemory, Tensor] = {}  # offloaded sums that are on the device
        self._summed, self._micro_batches = Counter[int](), 1

    def begin_step(self, micro_batches: int) -> None:
        self._summed, self._micro_batches = Counter(), micro_batches

    def acquire(self, bucket: int) -> None:
        """Waits until the bucket's place is free. Offloaded sums arrive during its backward pass."""
        if freed := self._freed.pop(self.places[bucket], None):
            freed()
        if (memory := self.memory.get(bucket)) and memory[0].placement.offload:
            self._streams[self.places[bucket]].run(self._fetch(memory, self._summed[bucket] == 0))

    def release(self, bucket: int) -> None:
        """Sends the bucket's gradients off. It is collective."""
        self._summed[bucket] += 1
        if memory := self.memory.get(bucket):
            stream = self._streams[self.places[bucket]]
            freed = self._freed[self.places[bucket]] = stream.run(self._sum(memory, self._summed[bucket]))
            if memory[0].placement.offload:
                stream.run(self._store(memory, freed))

    def finish(self) -> None:
        self._freed = {}
        for stream in self._streams.values():
            stream.join()

    def _fetch(self, memory: list[FlatMemory], is_first: bool) -> Job:
        for held in memory:
            total = self._fetched[held] = torch.empty_like(held.reduced_gradients)
            if not is_first:
                total.copy_(held.own_gradients, non_blocking=True)
        yield from ()

    def _sum(self, memory: list[FlatMemory], number: int) -> Job:
        """Adds the micro-batch with this number, from 1."""
        reductions = [self.replicas.start_reduction(held) for held in memory]
        for held, reduction in zip(memory, reductions, strict=True):
            yield reduction
            total, parameter_group = self._fetched.get(held, held.own_gradients), held.buffer.parameter_group
            (total.copy_ if number == 1 else total.add_)(held.reduced_gradients)
            held.gradients.zero_()
            if number == self._micro_batches:
                yield self.replicas.start_sum_of_copies(total, parameter_group)
                self.replicas.even_out(total, parameter_group)
                assert held.squared_norm is not None
                held.squared_norm.copy_(squared_norm([total]))

    def _store(self, memory: list[FlatMemory], summed: Wait) -> Job:
        yield summed
        for held in memory:
            held.own_gradients.copy_(self._fetched.pop(held), non_blocking=True)
