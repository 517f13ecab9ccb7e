"""When the data ranks' transfers start and end.

A bucket's gradients are reduce-scattered as soon as the step's last backward pass has left its layers. After
the update all weights are all-gathered, and a forward pass waits for each bucket only when it gets there.

NCCL cannot deadlock on these. A data group's ranks run the same stage by the same schedule, so they start
them at the same places among their other transfers, and none needs another stage to get anywhere. What
does join stages comes in `finish_reduction`, after a rank's last pipeline transfer.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from megadeep.model.watcher import Action
from megadeep.optim.buckets import Bucket
from megadeep.optim.memory import FlatMemory, round_masters
from megadeep.optim.replicas import ReplicaGroups, Wait
from megadeep.rules import StackName


class Overlap:
    """Runs a step's data-parallel collectives behind its passes or, unless `enabled`, between them."""

    def __init__(
        self,
        buckets: list[Bucket],
        memory: list[FlatMemory],
        replicas: ReplicaGroups,
        after_weight_gradients: Callable[[Action], None],
        enabled: bool,
    ) -> None:
        """`after_weight_gradients` runs an action behind those that the schedule has deferred so far."""
        self.replicas, self.after_weight_gradients, self.enabled = replicas, after_weight_gradients, enabled
        starts = {(bucket.stack, bucket.layers[0]): number for number, bucket in enumerate(buckets)}
        self._starting_at = starts if enabled else {}
        self._passes_left: dict[int, int] = {}  # forward passes of this step; all of these are by bucket
        self._gathering: dict[int | None, list[Wait]] = {}
        self._reducing: dict[int | None, list[Wait]] = {}
        self._memory: dict[int | None, list[FlatMemory]] = defaultdict(list)
        for held in memory:
            self._memory[held.buffer.key.bucket].append(held)

    def publish_weights(self) -> None:
        """Rounds the masters into the weights, and starts to all-gather those."""
        round_masters([held for memory in self._memory.values() for held in memory])
        for bucket, memory in self._memory.items():
            self._gathering[bucket] = [self.replicas.start_gather(held) for held in memory]
        if not self.enabled:
            self.await_weights()

    def await_weights(self) -> None:
        """Waits for the gathered weights. Call it before using weights or masters outside a step's passes."""
        for bucket in list(self._gathering):
            self._await(bucket)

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

    def finish_reduction(self) -> None:
        """Afterwards each rank's own gradients are summed over all ranks that hold those parameters."""
        for bucket in self._memory:
            self._reduce(bucket)
        for waits in self._reducing.values():
            for wait in waits:
                wait()
        self._reducing, self._passes_left = {}, {}
        for memory in self._memory.values():
            for held in memory:
                self.replicas.even_out(held.own_gradients, held.buffer.parameter_group)

    def _reduce(self, bucket: int | None) -> None:
        if bucket not in self._reducing:
            memory = self._memory.get(bucket, [])
            self._reducing[bucket] = [self.replicas.start_reduction(held) for held in memory]

    def _await(self, bucket: int | None) -> None:
        for wait in self._gathering.pop(bucket, ()):
            wait()
