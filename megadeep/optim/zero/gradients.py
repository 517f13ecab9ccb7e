"""Stage 2: after each backward pass, a bucket's gradients join the sums that the ranks own."""

from collections import Counter
from collections.abc import Mapping

import torch

from megadeep.optim.buffers import squared_norm
from megadeep.optim.memory import FlatMemory
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.side_stream import Job, SideStream

PLACES = 2  # One bucket's gradients leave while the next one's are computed.


class PooledGradients:
    """A place holds zeros whenever no bucket has it."""

    def __init__(
        self, memory: Mapping[int | None, list[FlatMemory]], replicas: ReplicaGroups, device: torch.device
    ) -> None:
        """`memory` is by bucket."""
        self.memory, self.replicas = memory, replicas
        self._streams = [SideStream(device) for _ in range(PLACES)]
        self._summed, self._micro_batches = Counter[int](), 1

    def begin_step(self, micro_batches: int) -> None:
        self._summed, self._micro_batches = Counter(), micro_batches

    def acquire(self, bucket: int) -> None:
        """Waits until the bucket's place is free."""
        self._streams[bucket % PLACES].join()

    def release(self, bucket: int) -> None:
        """Sends the bucket's gradients off. It is collective."""
        self._summed[bucket] += 1
        if memory := self.memory.get(bucket):
            self._streams[bucket % PLACES].run(self._sum(memory, self._summed[bucket]))

    def finish(self) -> None:
        for stream in self._streams:
            stream.join()

    def _sum(self, memory: list[FlatMemory], number: int) -> Job:
        """Adds the micro-batch with this number, from 1. Offloaded sums come to the device for that."""
        reductions = [self.replicas.start_reduction(held) for held in memory]
        for held, reduction in zip(memory, reductions, strict=True):
            term, is_first = held.reduced_gradients, number == 1
            total = held.own_gradients
            if held.placement.offload:
                total = term if is_first else total.to(term.device, non_blocking=True, copy=True)
            yield reduction
            if total is not term:
                total.copy_(term) if is_first else total.add_(term)
            if number == self._micro_batches:
                yield self.replicas.start_sum_of_copies(total, held.buffer.parameter_group)
                self.replicas.even_out(total, held.buffer.parameter_group)
                assert held.squared_norm is not None
                held.squared_norm.copy_(squared_norm([total]))
            if held.placement.offload:
                held.own_gradients.copy_(total, non_blocking=True)
            held.gradients.zero_()
