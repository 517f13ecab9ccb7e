"""The sharded optimizer (ZeRO-1): each data rank updates its range of every flat buffer."""

import torch
from torch import Tensor

from megadeep.config.optimizer import OptimizerConfig
from megadeep.model.stage import Stage
from megadeep.optim.adam import build_adam, describe_adam
from megadeep.optim.buckets import Bucket
from megadeep.optim.buffers import BufferKey, FlatBuffer, plan_buffers, row_norms
from megadeep.optim.exchange import MatrixExchange
from megadeep.optim.memory import FlatMemory, pieces
from megadeep.optim.muon import Muon
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.runs import Hyperparameters, HyperparametersOf, runs_alike
from megadeep.optim.scaling import Scaling
from megadeep.parallel.shard import ParameterGroup, Shard, Slot, slots_of


class ShardedOptimizer:
    """Allocates a stage's weights, gradients and optimizer state, and updates the ranges that it owns."""

    def __init__(
        self,
        stage: Stage,
        buckets: list[Bucket],
        replicas: ReplicaGroups,
        config: OptimizerConfig,
        scaling: Scaling,
        device: torch.device,
    ) -> None:
        def hyperparameters(shard: Shard, group: ParameterGroup) -> Hyperparameters:
            lr, eps, decay = scaling.of(shard.tensor)
            return Hyperparameters(lr, config.eps * eps, config.weight_decay * decay * group.decay)

        self.updates, dtype, data = 0, stage.runtime.dtype, replicas.data
        self.memory = [
            FlatMemory.allocate(
                buffer, data.rank(), replicas.is_primary(buffer.parameter_group), dtype, device
            )
            for buffer in _plan_buffers(stage, buckets, config, hyperparameters, data.size())
        ]
        for_adam = [held for held in self.memory if held.buffer.key.optimizer == "adamw"]
        for_muon = [held for held in self.memory if held.buffer.key.optimizer == "muon"]
        self.adam, self.muons = build_adam(runs_alike(for_adam, hyperparameters), config.betas, device), []
        # Tensor ranks share the work on split matrices. A user's layer is whole on each of them.
        for split, group in ((True, replicas.stage or data), (False, data)):
            if matrices := [held for held in for_muon if held.buffer.parameter_group.split == split]:
                exchange = MatrixExchange(matrices, group, group.size() // data.size(), dtype)
                self.muons.append(Muon(matrices, hyperparameters, config.momentum, exchange))
        self.description = describe_adam(device)
        if config.name == "muon":
            self.description = f"Muon for the layers' matrices; for the rest, {self.description}"

    def restart(self, updates: int) -> None:
        """Takes the state to be that after so many updates. Before the first, only the weights count."""
        self.updates = updates
        if updates == 0:
            for held in self.memory:
                for kind in held.owned.state.keys() - {"weight"}:
                    held.owned.state[kind].zero_()

    def add_squared_norm(self, total: Tensor) -> None:
        """Adds this rank's term of the whole model's squared gradient norm to a float64 scalar."""
        if norms := [row_norms(held.own_gradients) for held in self.memory if held.owned.primary]:
            total += torch.linalg.vector_norm(torch.cat(norms), dtype=torch.float64).square()

    def update(self, lr: float, gradient_scale: float) -> None:
        """Updates the master weights from the reduced gradients, which it overwrites. It is collective."""
        self.updates += 1
        if gradient_scale != 1:
            torch._foreach_mul_(pieces(held.own_gradients for held in self.memory), gradient_scale)
        self.adam.update(lr, self.updates)
        for muon in self.muons:
            muon.update(lr)

    def clear_gradients(self) -> None:
        torch._foreach_zero_(pieces(held.gradients for held in self.memory))


def _plan_buffers(
    stage: Stage,
    buckets: list[Bucket],
    config: OptimizerConfig,
    hyperparameters: HyperparametersOf,
    data_ranks: int,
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
        bucket, shard = bucket_of.get(slot.module) if len(slot.shape) > 1 else None, slot.shards[0]
        return BufferKey(slot.parameter_group, config.optimizer_of(shard.tensor.is_layer_matrix), bucket)

    # Parameters that train alike become neighbours, so that the update is a few long runs.
    slots = sorted(
        slots_of(stage),
        key=lambda slot: [hyperparameters(shard, slot.parameter_group) for shard in slot.shards],
    )
    return plan_buffers(slots, data_ranks, key_of)
