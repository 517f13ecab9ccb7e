"""The sharded optimizer (ZeRO-1): each data rank updates its range of every flat buffer."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.model.stage import Stage
from megadeep.optim.adam import build_adam, describe_adam
from megadeep.optim.buckets import Bucket
from megadeep.optim.buffers import BufferKey, FlatBuffer, plan_buffers, row_norms
from megadeep.optim.exchange import MatrixExchange
from megadeep.optim.memory import FlatMemory, FrozenMemory, pieces
from megadeep.optim.muon import ShardedMuon
from megadeep.optim.own import OnMatrices, OnRanges, caller
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.runs import runs_alike
from megadeep.optim.scaling import Hyperparameters, Scaling
from megadeep.optim.traits import own_optimizer
from megadeep.parallel.shard import Slot, slots_of


class Updater(Protocol):
    def update(self, lr: float, number: int) -> None:
        """Updates a part of a rank's weights. `number` counts the run's updates from 1."""


class ShardedOptimizer:
    """Allocates a stage's weights, gradients and optimizer state, and updates the ranges that it owns."""

    def __init__(
        self,
        stage: Stage,
        buckets: list[Bucket],
        replicas: ReplicaGroups,
        scaling: Scaling,
        device: torch.device,
    ) -> None:
        self.scaling, self.replicas, self.device = scaling, replicas, device
        config, traits, dtype = scaling.optimizer, scaling.traits, stage.runtime.dtype
        self.memory: list[FlatMemory] = []  # of the tensors that train
        self.frozen: list[FrozenMemory] = []
        for buffer in _plan_buffers(stage, buckets, scaling, replicas):
            data = replicas.holders(buffer.parameter_group).data
            place = data.rank(), replicas.is_primary(buffer.parameter_group), dtype, device
            if (name := buffer.key.optimizer) is None:
                self.frozen.append(FrozenMemory.allocate(buffer, *place))
            else:
                self.memory.append(FlatMemory.allocate(buffer, scaling.traits_of(name).state, *place))

        self.exchanges: list[MatrixExchange] = []
        chosen = self._trained_by(config.name) if traits.whole_matrices else []
        # Tensor ranks share the work on split matrices. A user's layer is whole on each of them.
        for split, routed in ((True, False), (False, False), (True, True)):
            kinds_of = ((held, held.buffer.parameter_group) for held in chosen)
            if matrices := [held for held, own in kinds_of if (own.split, own.routed) == (split, routed)]:
                data, with_tensor = replicas.holders(matrices[0].buffer.parameter_group)
                group = with_tensor if split else data
                ranks, kinds = group.size() // data.size(), tuple(matrices[0].own_tensors)
                self.exchanges.append(
                    MatrixExchange(matrices, group, ranks, torch.float32, kinds)
                    if config.has_own_class
                    else MatrixExchange(matrices, group, ranks, dtype)
                )
        self.updates = 0
        self.updaters: list[Updater] = []  # made by `restart`

    @property
    def description(self) -> str:
        name, adam = self.scaling.optimizer.name, describe_adam(self.device)
        if self.scaling.traits.whole_matrices:
            return f"{'Muon' if name == 'muon' else name} for the layers' matrices; for the rest, {adam}"
        return adam if name == "adamw" else name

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

        self.updaters = [build_adam(runs_alike(self._trained_by("adamw"), of), config.betas, self.device)]
        if not config.has_own_class:
            self.updaters += [ShardedMuon(exchange, of, config.momentum) for exchange in self.exchanges]
            return
        call = caller(own_optimizer(config), self.scaling.traits)
        if self.scaling.traits.whole_matrices:
            self.updaters += [OnMatrices(call, exchange, of) for exchange in self.exchanges]
        else:
            self.updaters.append(OnRanges(call, self.memory, of))

    def publish_frozen_weights(self) -> None:
        """Rounds and all-gathers them. That is needed only when they have been loaded. It is collective."""
        for held in self.frozen:
            held.round_master()
            self.replicas.start_gather(held)()

    def add_squared_norm(self, total: Tensor) -> None:
        """Adds this rank's term of the whole model's squared gradient norm to a float64 scalar."""
        if norms := [row_norms(held.own_gradients) for held in self.memory if held.owned.primary]:
            total += torch.linalg.vector_norm(torch.cat(norms), dtype=torch.float64).square()

    def update(self, lr: float, gradient_scale: float) -> None:
        """Updates the master weights from the reduced gradients, which it overwrites. It is collective."""
        self.updates += 1
        if gradient_scale != 1 and self.memory:
            torch._foreach_mul_(pieces(held.own_gradients for held in self.memory), gradient_scale)
        for updater in self.updaters:
            updater.update(lr, self.updates)

    def clear_gradients(self) -> None:
        if self.memory:
            torch._foreach_zero_(pieces(held.gradients for held in self.memory))

    def _trained_by(self, name: str) -> list[FlatMemory]:
        return [held for held in self.memory if held.buffer.key.optimizer == name]


def _plan_buffers(
    stage: Stage, buckets: list[Bucket], scaling: Scaling, replicas: ReplicaGroups
) -> list[FlatBuffer]:
    blocks = stage.blocks()
    bucket_of = {
        slot.module: number
        for number, bucket in enumerate(buckets)
        for layer in bucket.layers
        for slot in slots_of(blocks[bucket.stack, layer])
    }
    if buckets and stage.untied_head is not None:  # It is read after the last layer, and final before it.
        bucket_of[stage.untied_head] = len(buckets) - 1

    def key_of(slot: Slot) -> BufferKey:
        # Norms and biases are too small to be worth collectives of their own in each bucket.
        bucket = bucket_of.get(slot.module) if len(slot.shape) > 1 and slot.trains else None
        return BufferKey(slot.parameter_group, scaling.optimizer_of(slot.shards[0].tensor), bucket)

    # Parameters that train alike become neighbours, so that the update is a few long runs.
    slots = sorted(slots_of(stage), key=lambda slot: [scaling.hyperparameters(s.tensor) for s in slot.shards])
    return plan_buffers(slots, lambda group: replicas.holders(group).data.size(), key_of)
