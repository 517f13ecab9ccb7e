"""Running a user's optimizer on a rank's state: in flat ranges, or matrix by matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.optim.exchange import MatrixExchange
from megadeep.optim.interface import Optimizer
from megadeep.optim.memory import FlatMemory
from megadeep.optim.runs import HyperparametersOf, runs_alike
from megadeep.optim.scaling import Hyperparameters
from megadeep.optim.traits import OptimizerTraits

_ELEMENTS_AT_ONCE = 1 << 25  # bounds the temporaries of an `update`

Tensors = dict[str, Tensor]  # "weight", "gradient" and the state, all of one shape
Call = Callable[[Tensors, Hyperparameters, float, int], None]


def caller(optimizer: Optimizer, traits: OptimizerTraits) -> Call:
    """A function that calls `optimizer.update` with the run's learning rate and the number of its update."""

    @torch.no_grad()
    def call(tensors: Tensors, own: Hyperparameters, lr: float, number: int) -> None:
        state = {name: tensors[name] for name in traits.state}
        eps: dict[str, Any] = {"eps": own.eps} if traits.takes_eps else {}
        optimizer.update(
            tensors["weight"],
            tensors["gradient"],
            state,
            lr=lr * own.lr_multiplier,
            weight_decay=own.weight_decay,
            step=number - own.missed_updates,
            **eps,
        )
        if state.keys() != set(traits.state):
            raise UserError(
                f"{type(optimizer).__name__}.update has left the state {tuple(state)}, but its class "
                f"declares {traits.state}; only that is kept"
            )
        for name, value in state.items():
            if value is not tensors[name]:  # It has assigned a new tensor, as in `state["m"] = 0.9 * ...`.
                tensors[name].copy_(value)

    return call


class OnRanges:
    """Updates this rank's ranges of some buffers. The optimizer never sees the padding between tensors."""

    def __init__(self, call: Call, memory: list[FlatMemory], of: HyperparametersOf) -> None:
        self.call = call
        self.ranges = [
            (dict(zip(runs, parts, strict=True)), hyperparameters)
            for hyperparameters, runs in runs_alike(memory, of, across_padding=False).items()
            for flats in zip(*runs.values(), strict=True)
            for parts in zip(*(flat.split(_ELEMENTS_AT_ONCE) for flat in flats), strict=True)
        ]

    def update(self, lr: float, number: int) -> None:
        for tensors, hyperparameters in self.ranges:
            self.call(tensors, hyperparameters, lr, number)


class OnMatrices:
    """Updates each matrix whole, on the rank that the exchange brings it to. It is collective."""

    def __init__(self, call: Call, exchange: MatrixExchange, of: HyperparametersOf) -> None:
        self.call, self.exchange = call, exchange
        self.hyperparameters = {each.name: of(each) for round_ in exchange.rounds for each in round_.tensors}

    def update(self, lr: float, number: int) -> None:
        def update_one(tensor: TensorSpec, matrices: Tensors) -> None:
            self.call(matrices, self.hyperparameters[tensor.name], lr, number)

        self.exchange.transform_state(update_one)
