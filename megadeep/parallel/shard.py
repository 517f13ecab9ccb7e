"""The record of which part of a whole tensor a rank holds.

A tensor is laid out with its split axis first: row by row, or column by column where tensor ranks split the
columns. A tensor rank's share, and ZeRO's share of that, are then both one unbroken span of its elements.
Initialisation, the gradient norm, saving, loading and export all work from these spans.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megadeep import rng
from megadeep.ops.chunks import elements_at_once


@dataclass(frozen=True, slots=True)
class Shard:
    name: str  # of the whole tensor, with the global layer number
    shape: tuple[int, ...]  # of the whole tensor
    span: range  # the elements held
    column_major: bool = False
    mean: float = 0.0  # of the initial values
    std: float = 0.0

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...], mean: float = 0.0, std: float = 0.0) -> "Shard":
        return cls(name, shape, range(math.prod(shape)), mean=mean, std=std)

    @classmethod
    def rows(cls, name: str, shape: tuple[int, ...], rows: range, std: float = 0.0) -> "Shard":
        width = math.prod(shape[1:])
        return cls(name, shape, range(rows.start * width, rows.stop * width), std=std)

    @classmethod
    def columns(cls, name: str, shape: tuple[int, int], columns: range, std: float) -> "Shard":
        height = shape[0]
        return cls(name, shape, range(columns.start * height, columns.stop * height), True, std=std)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The whole tensor's, with the split axis first."""
        return self.shape[::-1] if self.column_major else self.shape

    def on_tensor_rank(self, rank: int, size: int) -> "Shard":
        """The span of this split tensor that a rank of the tensor group holds."""
        count, width = self.stored_shape[0], math.prod(self.stored_shape[1:])
        return replace(self, span=range(count * rank // size * width, count * (rank + 1) // size * width))

    def part(self, start: int, stop: int) -> "Shard":
        """Elements `start` to `stop` of those held."""
        return replace(self, span=self.span[start:stop])

    def write_initial_values(self, seed: int, out: Tensor) -> None:
        """Each value depends only on the seed, the whole name and the element's place in the whole."""
        if not self.std:
            out.fill_(self.mean)
            return
        key, at_once = rng.key(seed, "weights", self.name), elements_at_once(out, 16)
        for offset in range(0, len(self.span), at_once):
            span = self.span[offset : offset + at_once]
            elements = torch.arange(span.start, span.stop, device=out.device)
            out[offset : offset + at_once] = rng.normal(key, elements).mul_(self.std).add_(self.mean)


@dataclass(frozen=True, slots=True)
class ParameterGroup:
    """How a parameter is trained. Parameters that agree on all of it can share one flat buffer."""

    split: bool = False  # else every tensor rank holds a copy
    decay: bool = False
    low_precision: bool = False  # only GEMMs read it, so it takes their dtype
    shared_by_stages: bool = False


@dataclass(frozen=True, slots=True)
class Slot:
    """One parameter of a module: its shards back to back, then zeros up to its shape."""

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    shards: tuple[Shard, ...]
    parameter_group: ParameterGroup

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def on_tensor_rank(self, rank: int, size: int) -> "Slot":
        """What this split, unpadded parameter holds on a rank of the tensor group, as a flat one."""
        shards = tuple(shard.on_tensor_rank(rank, size) for shard in self.shards)
        return replace(self, shape=(sum(len(shard.span) for shard in shards),), shards=shards)

    def placed_shards(self, offset: int = 0) -> Iterator[tuple[Shard, int]]:
        for shard in self.shards:
            yield shard, offset
            offset += len(shard.span)

    def bind(self, memory: Tensor, gradient: Tensor | None = None) -> None:
        """Make the parameter a view of flat `memory`, and its `main_grad` a view of flat fp32 `gradient`."""
        column_major = self.shards[0].column_major
        values = shaped(memory, self.shape, column_major)
        parameter: Any = getattr(self.module, self.attribute, None)
        if parameter is None:
            setattr(self.module, self.attribute, parameter := nn.Parameter(values))
        else:  # A user's module may refer to it from several places.
            parameter.data = values
        if gradient is not None:
            parameter.main_grad = shaped(gradient, self.shape, column_major)
            if parameter.dtype == gradient.dtype:
                parameter.grad = parameter.main_grad
            else:
                parameter.register_post_accumulate_grad_hook(_add_to_main_grad)


def _add_to_main_grad(parameter: Any) -> None:
    """Autograd, which compiled layers use, gives a 16-bit parameter a 16-bit gradient."""
    parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


def shaped(flat: Tensor, shape: tuple[int, ...], column_major: bool) -> Tensor:
    return flat.view(shape[::-1]).t() if column_major else flat.view(shape)


class ShardedModule(nn.Module):
    """A module that declares its parameters and gets their memory later, so building it allocates nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.slots: list[Slot] = []

    def declare(
        self, attribute: str, shape: tuple[int, ...], parameter_group: ParameterGroup, *shards: Shard
    ) -> None:
        self.slots.append(Slot(self, attribute, shape, shards, parameter_group))


def slots_of(model: nn.Module) -> list[Slot]:
    return [slot for module in model.modules() if isinstance(module, ShardedModule) for slot in module.slots]
