"""A stage's parameters as views of a few flat buffers, so that no step loops over them in Python.

A buffer is the unit of data-parallel communication, and each data rank owns an equal range of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megadeep.parallel.shard import ParameterGroup, Shard, Slot

PARAMETER_ALIGNMENT = 64  # elements; vector loads and tensor cores want aligned operands
ROW = 256  # a buffer is whole rows on every data rank, so its norm can be taken row by row


class BufferKey(NamedTuple):
    """What the parameters of one buffer have in common."""

    parameter_group: ParameterGroup
    optimizer: str | None = "adamw"  # None: they are frozen
    bucket: int | None = None  # None: needed before the first layer, or final only after the last pass
    pooled: bool = False  # Its gradients, and under stage 3 its weights, take a place in a pool.


@dataclass(frozen=True)
class FlatBuffer:
    key: BufferKey
    slots: list[tuple[Slot, int]]  # each with its offset
    numel: int
    data_ranks: int

    @classmethod
    def packed(cls, key: BufferKey, slots: Iterable[Slot], data_ranks: int) -> Self:
        placed, end = [], 0
        for slot in slots:
            placed.append((slot, end))
            end += _rounded_up(slot.numel, PARAMETER_ALIGNMENT)
        return cls(key, placed, _rounded_up(end, ROW * data_ranks), data_ranks)

    @property
    def parameter_group(self) -> ParameterGroup:
        return self.key.parameter_group

    def on_tensor_rank(self, rank: int, size: int) -> Self:
        """How another rank of the tensor group has laid out this buffer of split matrices."""
        slots = (slot.on_tensor_rank(rank, size) for slot, _ in self.slots)
        return self.packed(self.key, slots, self.data_ranks)

    def bind(self, memory: Tensor, gradient: Tensor | None = None) -> None:
        for slot, offset in self.slots:
            place = slice(offset, offset + slot.numel)
            slot.bind(memory[place], None if gradient is None else gradient[place])

    def partitioned(self) -> Iterator[tuple[int, Shard, int]]:
        """The shards, cut where the ranges meet: each with its data rank, and its offset in that range."""
        share = self.numel // self.data_ranks
        for slot, slot_offset in self.slots:
            for shard, offset in slot.placed_shards(slot_offset):
                first, end = offset, offset + len(shard.span)
                while first < end:
                    rank, within = divmod(first, share)
                    last = min(end, (rank + 1) * share)
                    yield rank, shard.part(first - offset, last - offset), within
                    first = last

    def owned_by(self, data_rank: int) -> list[tuple[Shard, int]]:
        return [(shard, offset) for rank, shard, offset in self.partitioned() if rank == data_rank]


def plan_buffers(
    slots: Iterable[Slot],
    data_ranks: Callable[[ParameterGroup], int],
    key_of: Callable[[Slot], BufferKey] = lambda slot: BufferKey(slot.parameter_group),
) -> list[FlatBuffer]:
    """Packs the parameters into one buffer for each key, in the order that a forward pass needs them."""
    alike: dict[BufferKey, list[Slot]] = defaultdict(list)
    for slot in slots:
        alike[key_of(slot)].append(slot)
    keys = sorted(alike, key=lambda key: -1 if key.bucket is None else key.bucket)
    return [FlatBuffer.packed(key, alike[key], data_ranks(key.parameter_group)) for key in keys]


def squared_norm(flats: Iterable[Tensor]) -> Tensor:
    """Returns the sum of the squares of ranges of flat buffers, in float64. It is taken row by row.

    One fp32 sum over a whole buffer loses digits, and how many would depend on the layout.
    """
    rows = [torch.linalg.vector_norm(flat.view(-1, ROW), dim=1) for flat in flats]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64).square()


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
