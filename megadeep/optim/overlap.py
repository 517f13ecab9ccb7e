"""When the data ranks' transfers start and end.

A bucket's gradients are reduce-scattered as soon as the step's last backward pass has left its layers. After
the update all weights are all-gathered, and a forward pass waits for each bucket only when it gets there.
`zero/overlap.py` adds the transfers that pooled buffers need in every pass.

NCCL cannot deadlock on these. A data group's ranks run the same stage by the same schedule, so they start
them at the same places among their other transfers, and none needs another stage to get anywhere. What
does join stages comes in `finish_reduction`, after a rank's last pipeline transfer.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from megadeep.model.stage import Stage
from megadeep.model.watcher import Action
from megadeep.optim.buckets import Buckets
from megadeep.optim.memory import FlatMemory, HeldMemory, slots_in
from megadeep.optim.sharded import ShardedOptimizer
from megadeep.optim.side_stream import Job, SideStream, Wait
from megadeep.parallel.weight_copies import weight_copies
from megadeep.rules import StackName

Held = TypeVar("Held", bound=HeldMemory)


class Overlap:
    """Runs a step's data-parallel collectives behind its passes or, unless `enabled`, between them."""

    def __init__(self, buckets: Buckets, optimizer: ShardedOptimizer, stage: Stage, enabled: bool) -> None:
        # The second runs an action behind the weight gradients that the schedule has deferred so far.
        self.replicas, self.after_weight_gradients = optimizer.replicas, stage.deferral.run
        self.optimizer, self.enabled, memory = optimizer, enabled, optimizer.memory
        starts = {(bucket.stack, bucket.layers[0]): number for number, bucket in enumerate(buckets.all)}
        self._starting_at = starts if enabled else {}
        self._passes_left: dict[int, int] = {}  # forward passes of this step; all of these are by bucket
        self._gathering: dict[int | None, list[Wait]] = {}
        self._reducing: dict[int | None, list[Wait]] = {}
        self._gathered = by_bucket(held for held in memory if held.placement.pooled_weights is None)
        self._reduced = by_bucket(held for held in memory if held.placement.pooled_gradients is None)
        self._fp8 = {bucket: weight_copies(slots_in(memory)) for bucket, memory in self._gathered.items()}
        has_copies = self.replicas.dense.copies or self.replicas.routed.copies
        self._between_copies = SideStream(optimizer.device) if has_copies else None

    def publish_weights(self) -> None:
        """Starts to all-gather the weights, whose ranges are new."""
        for bucket, memory in self._gathered.items():
            self._gathering[bucket] = [*self._start_gathers(bucket, memory), self._fp8[bucket].refresh]
        if not self.enabled:
            self.await_weights()

    def await_weights(self) -> None:
        """Waits for the gathered weights. Call it before using weights or masters outside a step's passes."""
        for bucket in list(self._gathering):
            self._await(bucket)

    def expose_parameters(self) -> None:
        """From now on, a user may read the parameters whenever no passes run."""
        self.await_weights()

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Encloses any passes through the stage."""
        yield

    def begin_step(self, micro_batches: int) -> None:
        self._passes_left = dict.fromkeys(self._starting_at.values(), micro_batches)
        self._await(None)

    def starts_bucket(self, stack: StackName, layer: int) -> bool:
        return (stack, layer) in self._starting_at

    def entering(self, stack: StackName, layer: int) -> Action | None:
        """Micro-batches go backward in the order that they went forward, so the last is known here."""
        bucket = self._starting_at.get((stack, layer))
        if bucket is None or bucket not in self._passes_left:
            return None
        self._await(bucket)
        self._passes_left[bucket] -= 1
        if self._passes_left[bucket]:
            return None
        return partial(self.after_weight_gradients, partial(self._reduce, bucket))

    def leaving(self, stack: StackName, layer: int) -> Action | None:
        return None

    def finish_reduction(self) -> None:
        """Afterwards each rank's own gradients are summed over all ranks that hold those parameters."""
        for bucket in self._reduced:
            self._reduce(bucket)
        for waits in self._reducing.values():
            for wait in waits:
                wait()
        self._reducing, self._passes_left = {}, {}
        for memory in self._reduced.values():
            for held in memory:
                self.replicas.even_out(held.own_gradients, held.buffer.parameter_group)

    def end_step(self, updated: bool) -> None:
        if updated:
            self.publish_weights()
        self.optimizer.clear_gradients()  # beside the first all-gathers

    def connect(self) -> None:
        """Makes each reduction once, while the gradients are zero."""
        self.finish_reduction()

    def _start_gathers(self, bucket: int | None, memory: list[FlatMemory]) -> list[Wait]:
        return [self.replicas.start_gather(held) for held in memory]

    def _reduce(self, bucket: int | None) -> None:
        if bucket in self._reducing:
            return
        memory = self._reduced.get(bucket, [])
        if self._between_copies is None:
            self._reducing[bucket] = [self.replicas.start_reduction(held) for held in memory]
        else:
            self._reducing[bucket] = [self._between_copies.run(self._in_two_steps(held)) for held in memory]

    def _in_two_steps(self, held: FlatMemory) -> Job:
        yield self.replicas.start_reduction(held)
        yield self.replicas.start_sum_of_copies(held.own_gradients, held.buffer.parameter_group)

    def _await(self, bucket: int | None) -> None:
        for wait in self._gathering.pop(bucket, ()):
            wait()


def by_bucket(memory: Iterable[Held]) -> dict[int | None, list[Held]]:
    found: dict[int | None, list[Held]] = defaultdict(list)
    for held in memory:
        found[held.buffer.key.bucket].append(held)
    return dict(found)
