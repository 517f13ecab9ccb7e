"""The update of some buffers on the device, by the optimizers that train them."""

from typing import Protocol

import torch

from megadeep.optim.adam import build_adam
from megadeep.optim.exchange import MatrixExchange
from megadeep.optim.interface import Optimizer
from megadeep.optim.memory import FlatMemory, pieces
from megadeep.optim.muon import ShardedMuon
from megadeep.optim.own import OnMatrices, OnRanges, caller
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.runs import HyperparametersOf, runs_alike
from megadeep.optim.scaling import Scaling


class Updater(Protocol):
    def update(self, lr: float, number: int) -> None:
        """Updates a part of a rank's weights. `number` counts the run's updates from 1."""


class Updates:
    def __init__(
        self, memory: list[FlatMemory], replicas: ReplicaGroups, scaling: Scaling, dtype: torch.dtype
    ) -> None:
        """`dtype` is that of the GEMMs."""
        self.memory, self.scaling, config = memory, scaling, scaling.optimizer
        self.exchanges: list[MatrixExchange] = []
        chosen = self._trained_by(config.name) if scaling.traits.whole_matrices else []
        # Tensor ranks share the work on split matrices. A user's layer is whole on each of them.
        for split, routed in ((True, False), (False, False), (True, True)):
            kinds_of = ((held, held.buffer.parameter_group) for held in chosen)
            if matrices := [held for held, own in kinds_of if (own.split, own.routed) == (split, routed)]:
                holders = replicas.holders(matrices[0].buffer.parameter_group)
                group = holders.of_split_matrices if split else holders.of_whole_matrices
                ranks, kinds = group.size() // holders.data.size(), tuple(matrices[0].own_tensors)
                self.exchanges.append(
                    MatrixExchange(matrices, group, ranks, torch.float32, kinds)
                    if config.has_own_class
                    else MatrixExchange(matrices, group, ranks, dtype)
                )
        self._updaters: list[Updater] = []

    def restart(self, of: HyperparametersOf, own: Optimizer | None, device: torch.device) -> None:
        """`own` is the user's optimizer, if the config names one."""
        config, traits = self.scaling.optimizer, self.scaling.traits
        self._updaters = [build_adam(runs_alike(self._trained_by("adamw"), of), config.betas, device)]
        if own is None:
            self._updaters += [ShardedMuon(exchange, of, config.momentum) for exchange in self.exchanges]
        elif traits.whole_matrices:
            self._updaters += [OnMatrices(caller(own, traits), exchange, of) for exchange in self.exchanges]
        else:
            self._updaters.append(OnRanges(caller(own, traits), self.memory, of))

    def run(self, lr: float, gradient_scale: float, number: int) -> None:
        """Updates the master weights from the summed gradients, which it overwrites. It is collective."""
        if gradient_scale != 1 and self.memory:
            torch._foreach_mul_(pieces(held.own_gradients for held in self.memory), gradient_scale)
        for updater in self._updaters:
            updater.update(lr, number)

    def _trained_by(self, name: str) -> list[FlatMemory]:
        return [held for held in self.memory if held.buffer.key.optimizer == name]
