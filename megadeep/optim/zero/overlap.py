"""Following each pass from bucket to bucket, to fill and empty the pools' places in time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

import torch

from megadeep.model.stage import Stage
from megadeep.model.watcher import Action
from megadeep.ops.fp8.weights import BACKWARD, BOTH, FORWARD
from megadeep.optim.buckets import Buckets
from megadeep.optim.memory import FlatMemory, HeldMemory
from megadeep.optim.overlap import Overlap, by_bucket
from megadeep.optim.sharded import ShardedOptimizer
from megadeep.optim.side_stream import Job, SideStream, Wait
from megadeep.optim.zero.gradients import PooledGradients
from megadeep.optim.zero.weights import PooledWeights
from megadeep.rules import StackName


class PooledOverlap(Overlap):
    """The buffers that are not pooled, such as the tables and the norms, travel as under stage 1."""

    def __init__(self, buckets: Buckets, optimizer: ShardedOptimizer, stage: Stage, enabled: bool) -> None:
        super().__init__(buckets, optimizer, stage, enabled)
        self.buckets, self.offload, device = buckets, optimizer.offload, optimizer.device
        pooled = by_bucket(held for held in optimizer.memory if held.buffer.key.pooled)
        self.gradients = PooledGradients(pooled, buckets.gradient_places, self.replicas, device)
        self.weights: PooledWeights | None = None
        if buckets.weight_places:
            memory: list[HeldMemory] = [*optimizer.memory, *optimizer.frozen]
            gathered = by_bucket(held for held in memory if held.buffer.key.pooled)
            self.weights = PooledWeights(
                gathered, buckets.weight_places, self.replicas, self._await_update, device
            )
        self._publishing = SideStream(device)
        blocks, numbered = stage.blocks(), list(enumerate(buckets.all))
        self._first_of = {(each.stack, each.layers[0]): number for number, each in numbered}
        self._last_of = {(each.stack, each.layers[-1]): number for number, each in numbered}
        self._defers = [
            stage.defers(each.layers[0], blocks[each.stack, each.layers[0]], wholly=True)
            for each in buckets.all
        ]
        recomputes = stage.runtime.recompute_every or stage.runtime.selective
        self._read_backward = BOTH if recomputes else (BACKWARD,)  # of the weights' FP8 copies
        self._upcoming: Iterator[int] | None = None  # in a step: the bucket after each that is visited
        self._is_exposed = self._is_in_passes = False

    def publish_weights(self) -> None:
        super().publish_weights()
        if self.weights:
            self.weights.refill()

    def await_weights(self) -> None:
        super().await_weights()
        if self.weights:
            self.weights.finish()
        if self.offload:
            self.offload.synchronize()

    def expose_parameters(self) -> None:
        was_exposed, self._is_exposed = self._is_exposed, True
        if self._is_in_passes:  # A hook on a layer has asked.
            return
        super().expose_parameters()
        if self.weights and not was_exposed:
            self.weights.show_owned()

    @contextmanager
    def passes(self) -> Iterator[None]:
        if self.weights and self._is_exposed:
            self.weights.show_places()
        self._is_in_passes = True
        try:
            yield
        finally:
            self._is_in_passes = False
            if self.weights and self._is_exposed:
                self.weights.show_owned()

    def begin_step(self, micro_batches: int) -> None:
        super().begin_step(micro_batches)
        self.gradients.begin_step(micro_batches)
        self._upcoming = islice(self.buckets.visits(), 1, None)

    def starts_bucket(self, stack: StackName, layer: int) -> bool:
        return (stack, layer) in self._first_of

    def entering(self, stack: StackName, layer: int) -> Action | None:
        if (bucket := self._first_of.get((stack, layer))) is None:
            return None
        of_unpooled = super().entering(stack, layer)
        self._visit(bucket, (FORWARD,))
        if self._upcoming is None:
            return None
        earlier = self._last_of.get((stack, layer - 1))
        is_in_pass = earlier is not None and self.buckets.all[earlier].chunk == self.buckets.all[bucket].chunk
        return partial(self._between, bucket, earlier if is_in_pass else None, of_unpooled)

    def leaving(self, stack: StackName, layer: int) -> Action | None:
        return None if self._upcoming is None else partial(self._between, None, self._last_of[stack, layer])

    def finish_reduction(self) -> None:
        self._upcoming = None
        self.gradients.finish()
        super().finish_reduction()

    def end_step(self, updated: bool) -> None:
        if updated and self.offload:
            self.publish_weights()
        else:
            super().end_step(updated)

    def connect(self) -> None:
        self.gradients.begin_step(1)
        for bucket in range(len(self.buckets.all)):
            self._visit(bucket, directions=())
            self.gradients.acquire(bucket)
            self.gradients.release(bucket)
        super().connect()

    @torch.no_grad()
    def _between(self, left: int | None, reached: int | None, of_unpooled: Action | None = None) -> None:
        """A backward pass goes from one bucket to the next. Its weights come first, as it waits for them."""
        if reached is not None:
            self._visit(reached, self._read_backward)
        if left is not None:
            self._with_gradients_of(left, self._release)
        if of_unpooled is not None:
            of_unpooled()
        if reached is not None:
            self._with_gradients_of(reached, self.gradients.acquire)

    def _with_gradients_of(self, bucket: int, work: Callable[[int], None]) -> None:
        if self._defers[bucket]:
            self.after_weight_gradients(partial(work, bucket))
        else:
            work(bucket)

    def _release(self, bucket: int) -> None:
        self.gradients.release(bucket)
        if not self.enabled:
            self.gradients.finish()

    def _visit(self, bucket: int, directions: Sequence[int]) -> None:
        if self.weights is None:
            return
        self.weights.acquire(bucket, directions)
        # Outside a step, forward passes follow each other.
        following = (
            (bucket + 1) % len(self.buckets.all) if self._upcoming is None else next(self._upcoming, bucket)
        )
        if self.enabled:
            self.weights.prefetch(following, bucket)

    def _start_gathers(self, bucket: int | None, memory: list[FlatMemory]) -> list[Wait]:
        if self.offload is None:
            return super()._start_gathers(bucket, memory)
        return [self._publishing.run(self._gathers_after_update(bucket, memory))]

    def _gathers_after_update(self, bucket: int | None, memory: list[FlatMemory]) -> Job:
        """Only now has the update read the gradients that are not pooled, so that they can be cleared."""
        self._await_update(bucket)
        gathers = super()._start_gathers(bucket, memory)
        for held in memory:
            if not held.buffer.key.pooled:
                held.gradients.zero_()
        yield from gathers

    def _await_update(self, bucket: int | None) -> None:
        if self.offload:
            self.offload.await_update(bucket)
