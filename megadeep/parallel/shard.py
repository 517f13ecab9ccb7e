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
from megadeep.description.tensors import TensorSpec
from megadeep.ops.chunks import elements_at_once


@dataclass(frozen=True, slots=True)
class Shard:
    tensor: TensorSpec  # the whole one, with its name, its role and its layer
    span: range  # the elements held

    @classmethod
    def of(cls, tensor: TensorSpec, rank: int = 0, size: int = 1) -> "Shard":
        """What one of `size` tensor ranks holds; by default, all of it."""
        return cls(tensor, tensor.span(rank, size))

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole tensor's."""
        return self.tensor.shape

    @property
    def column_major(self) -> bool:
        return self.tensor.split == "columns"

    def part(self, start: int, stop: int) -> "Shard":
        """Elements `start` to `stop` of those held."""
        return replace(self, span=self.span[start:stop])

    def write_initial_values(self, seed: int, out: Tensor, device: torch.device | None = None) -> None:
        """Each value depends only on the seed, the whole name and the element's place in the whole.

        They are drawn on `device`, which by default is that of `out`.
        """
        mean, std = self.tensor.mean, self.tensor.std
        if (turn := self.tensor.one_hot) is not None:
            hot = turn.number(self.tensor.layer or 0) % self.tensor.numel
            out.copy_(torch.arange(self.span.start, self.span.stop, device=out.device) == hot)
            return
        if not std:
            out.fill_(mean)
            return
        like = out.new_empty(0, device=device or out.device)
        key, at_once = rng.key(seed, "weights", self.name), elements_at_once(like, 16)
        for offset in range(0, len(self.span), at_once):
            span = self.span[offset : offset + at_once]
            elements = torch.arange(span.start, span.stop, device=like.device)
            out[offset : offset + at_once] = rng.normal(key, elements).mul_(std).add_(mean)


@dataclass(frozen=True, slots=True)
class ParameterGroup:
    """How a parameter is trained. Parameters that agree on all of it can share one flat buffer."""

    split: bool = False  # else every tensor rank holds a copy
    decay: bool = False
    low_precision: bool = False  # only GEMMs read it, so it takes their dtype
    shared_by_stages: bool = False
    routed: bool = False  # of a mixture's experts, which other expert ranks do not hold

    @classmethod
    def of(cls, tensor: TensorSpec) -> "ParameterGroup":
        holders = tensor.role == "tokens", tensor.expert is not None
        return cls(tensor.split is not None, tensor.decays, tensor.low_precision, *holders)


@dataclass(frozen=True, slots=True)
class Slot:
    """One parameter of a module: its shards back to back, then zeros up to its shape."""

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    shards: tuple[Shard, ...]

    @property
    def parameter_group(self) -> ParameterGroup:
        return ParameterGroup.of(self.shards[0].tensor)

    @property
    def trains(self) -> bool:
        """Whether the parameter trains. All its shards agree on this."""
        return self.shards[0].tensor.trains

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def on_tensor_rank(self, rank: int, size: int) -> "Slot":
        """What this split, unpadded parameter holds on a rank of the tensor group, as a flat one."""
        shards = tuple(Shard.of(shard.tensor, rank, size) for shard in self.shards)
        return replace(self, shape=(sum(len(shard.span) for shard in shards),), shards=shards)

    def placed_shards(self, offset: int = 0) -> Iterator[tuple[Shard, int]]:
        for shard in self.shards:
            yield shard, offset
            offset += len(shard.span)

    def bind(self, memory: Tensor, gradient: Tensor | None = None) -> None:
        """Make the parameter a view of flat `memory`, and its `main_grad` a view of flat fp32 `gradient`.

        A frozen parameter has no gradient: its `main_grad` is None, which the fused backward passes go by.
        """
        column_major = self.shards[0].column_major
        values = shaped(memory, self.shape, column_major)
        parameter: Any = getattr(self.module, self.attribute, None)
        if parameter is None:
            setattr(self.module, self.attribute, parameter := nn.Parameter(values))
        else:  # A user's module may refer to it from several places.
            parameter.data = values
        if not self.trains:
            parameter.requires_grad, parameter.main_grad = False, None
        elif gradient is not None:
            parameter.main_grad = shaped(gradient, self.shape, column_major)
            if parameter.dtype == gradient.dtype:
                parameter.grad = parameter.main_grad
            else:
                parameter.register_post_accumulate_grad_hook(_add_to_main_grad)


def _add_to_main_grad(parameter: Any) -> None:
    """Adds a parameter's gradient to its fp32 `main_grad`.

    Autograd, which compiled layers use, gives a 16-bit parameter a 16-bit gradient.
    """
    parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


def shaped(flat: Tensor, shape: tuple[int, ...], column_major: bool) -> Tensor:
    return flat.view(shape[::-1]).t() if column_major else flat.view(shape)


class ShardedModule(nn.Module):
    """A module that declares its parameters and gets their memory later, so building it allocates nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.slots: list[Slot] = []

    def declare(self, attribute: str, shape: tuple[int, ...], *shards: Shard) -> None:
        self.slots.append(Slot(self, attribute, shape, shards))

    def declare_whole(self, attribute: str, tensor: TensorSpec | None) -> None:
        """A parameter that every tensor rank holds all of, or None in its place."""
        if tensor is None:
            setattr(self, attribute, None)
        else:
            self.declare(attribute, tensor.shape, Shard.of(tensor))


def slots_of(model: nn.Module) -> list[Slot]:
    return [slot for module in model.modules() if isinstance(module, ShardedModule) for slot in module.slots]
