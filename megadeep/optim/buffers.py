"""A stage's parameters as views of a few flat buffers.

DeepSpeed sees only the buffers, so nothing in a step loops over thousands of parameters in Python.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megadeep.parallel.shard import ParameterGroup, Shard, Slot

PARAMETER_ALIGNMENT = 64  # elements; vector loads and tensor cores want aligned operands
_ROW = 256  # a buffer is whole rows on every data rank, so its norm can be taken row by row


@dataclass(frozen=True)
class FlatBuffer:
    parameter_group: ParameterGroup
    slots: list[tuple[Slot, int]]  # each with its offset
    numel: int

    def bind(self, memory: Tensor, gradient: Tensor) -> None:
        for slot, offset in self.slots:
            slot.bind(memory[offset : offset + slot.numel], gradient[offset : offset + slot.numel])

    def shards_within(self, start: int, stop: int) -> Iterator[tuple[Shard, int]]:
        """What lies in a range of the buffer, with offsets from the range's start."""
        for slot, slot_offset in self.slots:
            for shard, offset in slot.placed_shards(slot_offset):
                first, last = max(start, offset), min(stop, offset + len(shard.span))
                if first < last:
                    yield shard.part(first - offset, last - offset), first - start


def plan_buffers(slots: list[Slot], data_ranks: int) -> list[FlatBuffer]:
    alike: dict[ParameterGroup, list[Slot]] = defaultdict(list)
    for slot in slots:
        alike[slot.parameter_group].append(slot)
    buffers = []
    for parameter_group, members in alike.items():
        placed, end = [], 0
        for slot in members:
            placed.append((slot, end))
            end += _rounded_up(slot.numel, PARAMETER_ALIGNMENT)
        buffers.append(FlatBuffer(parameter_group, placed, _rounded_up(end, _ROW * data_ranks)))
    return buffers


def buffer_norm(flat: Tensor) -> Tensor:
    """The L2 norm. One fp32 sum over a whole buffer loses digits, and how many would depend on the layout."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(flat.view(-1, _ROW), dim=1), dtype=torch.float64)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
