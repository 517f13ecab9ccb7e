"""The sharded optimizer (ZeRO): each data rank updates its range of every flat buffer."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.model.stage import Stage
from megadeep.optim.adam import describe_adam
from megadeep.optim.buckets import Buckets
from megadeep.optim.buffers import BufferKey, FlatBuffer, plan_buffers, squared_norm
from megadeep.optim.exchange import MatrixExchange
from megadeep.optim.memory import (
    FlatMemory,
    FrozenMemory,
    Placement,
    pieces,
    round_masters,
    slots_in,
    weight_dtype,
)
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.scaling import Hyperparameters, Scaling
from megadeep.optim.traits import own_optimizer
from megadeep.optim.updates import Updates
from megadeep.optim.zero.offload import Offload
from megadeep.optim.zero.pool import lay_out
from megadeep.parallel.shard import Slot, slots_of
from megadeep.parallel.weight_copies import weight_copies

Observer = Callable[[list[FlatMemory]], AbstractContextManager[object]]  # encloses the update of these


class ShardedOptimizer:
    """Allocates a stage's weights, gradients and optimizer state, and updates the ranges that it owns."""

    def __init__(
        self, stage: Stage, buckets: Buckets, replicas: ReplicaGroups, scaling: Scaling, device: torch.device
    ) -> None:
        self.scaling, self.replicas, self.device = scaling, replicas, device
        zero, dtype = buckets.zero, stage.runtime.dtype
        buffers = _plan_buffers(stage, buckets, scaling, replicas)
        pooled = [buffer for buffer in buffers if buffer.key.pooled]
        of_weights = [(buffer, weight_dtype(buffer, dtype)) for buffer in pooled if zero.stage == 3]
        of_gradients = [(buffer, torch.float32) for buffer in pooled if buffer.key.optimizer]
        weights, _ = lay_out(of_weights, buckets.weight_places, device)
        gradients, self.gradient_pool = lay_out(of_gradients, buckets.gradient_places, device)

        # A CPU's allocator would leave a hole among the activations for each transfer's temporary.
        divided = [each for each in of_gradients if device.type == "cpu" and each[0].data_ranks > 1]
        received, _ = lay_out(divided, buckets.gradient_places, device)

        self.memory: list[FlatMemory] = []  # of the tensors that train
        self.frozen: list[FrozenMemory] = []
        for buffer in buffers:
            data = replicas.holders(buffer.parameter_group).data
            key = buffer.key
            placement = Placement(weights.get(key), gradients.get(key), zero.offload, received.get(key))
            place = data.rank(), replicas.is_primary(buffer.parameter_group), dtype, device, placement
            if (name := buffer.key.optimizer) is None:
                self.frozen.append(FrozenMemory.allocate(buffer, *place))
            else:
                self.memory.append(FlatMemory.allocate(buffer, scaling.traits_of(name).state, *place))
        unpooled = (held for held in self.frozen if held.placement.pooled_weights is None)
        self._frozen_in_fp8 = weight_copies(slots_in(unpooled))
        self.offload = Offload(self.memory, buckets.updated_at_once, device) if zero.offload else None
        parts = self.offload.parts if self.offload else [self.memory]
        self._parts = [Updates(memory, replicas, scaling, dtype) for memory in parts]
        self.updates = 0

    @property
    def description(self) -> str:
        name, adam = self.scaling.optimizer.name, describe_adam(self.device)
        if self.scaling.traits.whole_matrices:
            return f"{'Muon' if name == 'muon' else name} for the layers' matrices; for the rest, {adam}"
        return adam if name == "adamw" else name

    @property
    def exchanges(self) -> list[MatrixExchange]:
        return [exchange for part in self._parts for exchange in part.exchanges]

    def held_bytes(self) -> tuple[int, int]:
        """Of weights, gradients and optimizer state: those on the device, and those on a GPU's host."""
        flats = [
            flat
            for held in self.frozen
            for flat in (held.weights, held.own_weights, *held.owned.state.values())
        ]
        for held in (*self.memory, *(held for part in self._parts for held in part.memory)):
            flats += held.weights, held.gradients, held.own_weights, *held.own_tensors.values()
        storages = {(each := flat.untyped_storage()).data_ptr(): each for flat in flats}
        on_device = sum(each.nbytes() for each in storages.values() if each.device.type == self.device.type)
        return on_device, sum(each.nbytes() for each in storages.values()) - on_device

    def restart(self, updates: int, missed_updates: Mapping[str, int]) -> None:
        """Takes the state to be that after so many updates. Before the first, only the weights count.

        `missed_updates` says, by name, how many of them came before a tensor's state began.
        """
        self.updates, config = updates, self.scaling.optimizer
        if updates == 0:
            for held in self.memory:
                for kind in held.owned.state.keys() - {"weight"}:
                    held.owned.state[kind].zero_()

        def of(tensor: TensorSpec) -> Hyperparameters:
            own = self.scaling.hyperparameters(tensor)
            if not self.scaling.traits.takes_eps and self.scaling.optimizer_of(tensor) == config.name:
                own = own._replace(eps=0.0)  # so that it splits no run
            return (
                own._replace(missed_updates=missed_updates[tensor.name])
                if tensor.name in missed_updates
                else own
            )

        own = own_optimizer(config) if config.has_own_class else None
        for part in self._parts:
            part.restart(of, own, self.device)

    def round_loaded_masters(self) -> None:
        """Makes this rank's ranges of the weights from masters that have been written. It is collective."""
        for frozen in self.frozen:
            frozen.round_master()
            if frozen.placement.pooled_weights is None:  # No step gathers these.
                self.replicas.start_gather(frozen)()
        self._frozen_in_fp8.refresh()
        if self.offload:
            self.offload.round_masters()
        else:
            round_masters(self.memory)

    def add_squared_norm(self, total: Tensor) -> None:
        """Adds this rank's term of the whole model's squared gradient norm to a float64 scalar."""
        counted = [held for held in self.memory if held.owned.primary]
        if whole := [held.own_gradients for held in counted if held.squared_norm is None]:
            total += squared_norm(whole)
        if taken := [held.squared_norm for held in counted if held.squared_norm is not None]:
            total += torch.stack(taken).sum()

    def update(self, lr: float, gradient_scale: float, observer: Observer | None = None) -> None:
        """Makes new weights from the summed gradients, in this rank's ranges. It is collective."""
        self.updates += 1

        def of_part(number: int) -> None:
            part = self._parts[number]
            with observer(part.memory) if observer else nullcontext():
                part.run(lr, gradient_scale, self.updates)

        if self.offload:
            self.offload.update(of_part, beside_passes=observer is None)
        else:
            of_part(0)
            round_masters(self.memory)

    def on_device(self) -> Iterable[list[FlatMemory]]:
        """The buffers that train, some at a time, with their gradients and state on the device."""
        return self.offload.visit() if self.offload else [self.memory]

    def clear_gradients(self) -> None:
        """Pooled gradients need none of it: a step's first micro-batch overwrites their sums."""
        if whole := [held.gradients for held in self.memory if held.placement.pooled_gradients is None]:
            torch._foreach_zero_(pieces(whole))


def _plan_buffers(
    stage: Stage, buckets: Buckets, scaling: Scaling, replicas: ReplicaGroups
) -> list[FlatBuffer]:
    blocks = stage.blocks()
    bucket_of = {
        slot.module: number
        for number, bucket in enumerate(buckets.all)
        for layer in bucket.layers
        for slot in slots_of(blocks[bucket.stack, layer])
    }
    # The head is read after the last layer, and final before it.
    if buckets.all and not buckets.are_pooled and stage.untied_head is not None:
        bucket_of[stage.untied_head] = len(buckets.all) - 1

    def key_of(slot: Slot) -> BufferKey:
        tensor, group = slot.shards[0].tensor, slot.parameter_group
        is_pooled = tensor.is_pooled(buckets.zero, replicas.holders(group).replicas)
        # Norms and biases are too small to be worth collectives of their own in each bucket.
        # Under offload, a router's all-gather would wait for its update, and hold up all later ones.
        is_large = len(slot.shape) > 1 and slot.trains and not buckets.zero.offload
        bucket = bucket_of.get(slot.module) if is_pooled or is_large else None
        return BufferKey(group, scaling.optimizer_of(tensor), bucket, is_pooled)

    # Parameters that train alike become neighbours, so that the update is a few long runs.
    slots = sorted(slots_of(stage), key=lambda slot: [scaling.hyperparameters(s.tensor) for s in slot.shards])
    return plan_buffers(slots, lambda group: replicas.holders(group).data.size(), key_of)
