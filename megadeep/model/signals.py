"""Sums of squares of each layer's activations, gathered on the device during a monitored step."""

from dataclasses import dataclass

import torch
from torch import Tensor

COLUMNS = ("tokens", "variance", "branch", "skip")


@dataclass(frozen=True)
class Recorder:
    """Adds one pass through a stack to `sums`, a row for each of its layers. Padding is left out."""

    sums: Tensor
    real: Tensor  # for each held row

    def for_layer(self, number: int) -> "Recorder":
        return Recorder(self.sums[number], self.real)

    @torch.no_grad()
    def sublayer(self, branch: Tensor, skip: Tensor) -> None:
        self._add("branch", torch.linalg.vector_norm(branch, dim=-1).square())
        self._add("skip", torch.linalg.vector_norm(skip.flatten(1), dim=-1).square())

    @torch.no_grad()
    def output(self, x: Tensor) -> None:
        centred = x - x.mean(dim=-1, keepdim=True)
        self._add("variance", centred.square().flatten(1).mean(dim=-1))
        self._add("tokens", self.real)

    def _add(self, column: str, per_token: Tensor) -> None:
        self.sums[COLUMNS.index(column)] += (per_token * self.real).sum(dtype=torch.float64)
