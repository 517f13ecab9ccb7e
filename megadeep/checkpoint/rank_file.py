"""The file that one rank contributes to a checkpoint: the elements it owns, and no others."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megadeep.checkpoint.files import safetensors_header, write_durably
from megadeep.checkpoint.manifest import stored_name
from megadeep.optim.state import OptimizerShard
from megadeep.optim.traits import BUILT_IN
from megadeep.parallel.shard import Shard

_FETCHED_AT_ONCE = 1 << 24  # elements brought from a device for one write
State = list[
    dict[str, list[Tensor]]
]  # for each optimizer shard, by kind: a flat tensor in consecutive blocks


class Contribution(NamedTuple):
    """The manifest's entries for one rank's file."""

    files: dict[str, dict[str, Any]]
    tensors: dict[str, dict[str, Any]]


def merged(contributions: Iterable[Contribution]) -> Contribution:
    files, tensors = whole = Contribution({}, {})
    for contribution in contributions:
        files |= contribution.files
        for name, record in contribution.tensors.items():
            if tensors.setdefault(name, record) is not record:
                tensors[name]["pieces"] += record["pieces"]
    for record in tensors.values():
        record["pieces"].sort(key=lambda piece: piece[1])
    return whole


class RankFile:
    def __init__(self, rank: int, optimizer_shards: list[OptimizerShard]) -> None:
        self.name = f"rank-{rank:05d}.safetensors"
        self.optimizer_shards = [owned for owned in optimizer_shards if owned.primary and owned.shards]
        self.live: State = [
            {kind: [flat] for kind, flat in owned.state.items()} for owned in self.optimizer_shards
        ]
        self.state_bytes = sum(
            flat.nbytes for owned in self.optimizer_shards for flat in owned.state.values()
        )
        self._copy: State | None = None

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def reserve_copy(self) -> None:
        """Allocates and touches the memory for the copy ahead of the first save.

        Touching fresh pages takes ten times as long as copying into them.
        """
        self._copy = [{kind: _host_blocks(flat) for kind, (flat,) in state.items()} for state in self.live]

    def snapshot(self) -> State:
        assert self._copy is not None
        devices = set()
        for copy, state in zip(self._copy, self.live, strict=True):
            for kind, (flat,) in state.items():
                devices.add(flat.device)
                for block, part in zip(copy[kind], flat.split(list(map(len, copy[kind]))), strict=True):
                    block.copy_(part, non_blocking=True)
        for device in devices - {torch.device("cpu")}:
            torch.cuda.current_stream(device).synchronize()
        return self._copy

    def write(self, folder: Path, state: State) -> Contribution:
        if not self.optimizer_shards:
            return Contribution({}, {})
        shapes = {
            stored_name(shard.name, kind): _stored_shape(shard)
            for kind, index in self._order()
            for shard, _ in self.optimizer_shards[index].shards
        }
        header, starts = safetensors_header(shapes)
        size, checksums = write_durably(folder / self.name, self._chunks(header, state))
        tensors = {}
        for owned in self.optimizer_shards:
            names = list(owned.state)[1:]
            state_of_own = {"state": names} if names and owned.optimizer not in BUILT_IN else {}
            for shard, _ in owned.shards:
                offsets = [starts[stored_name(shard.name, kind)] for kind in owned.state]
                tensors[shard.name] = {
                    "shape": shard.shape,
                    "order": "columns" if shard.column_major else "rows",
                    "pieces": [(self.name, shard.span.start, shard.span.stop, offsets)],
                    "optimizer": owned.optimizer,
                    **state_of_own,
                }
        return Contribution({self.name: {"size": size, "checksums": checksums}}, tensors)

    def _order(self) -> list[tuple[str, int]]:
        """Kinds and optimizer shards as the file has them. The weights come first, to be read alone."""
        kinds = dict.fromkeys(kind for state in self.live for kind in state)
        return [(kind, index) for kind in kinds for index, state in enumerate(self.live) if kind in state]

    def _chunks(self, header: bytes, state: State) -> Iterator[bytes | memoryview]:
        yield header
        for kind, index in self._order():
            for start, stop in _unbroken_runs(self.optimizer_shards[index]):
                for part in _within(state[index][kind], start, stop):
                    yield part.cpu().numpy().data


def _host_blocks(flat: Tensor) -> list[Tensor]:
    """Allocates host memory for a copy of the state.

    For a GPU it is pinned, and comes in powers of two, because PyTorch would round each block up to one.
    """
    if flat.is_cpu:
        return [torch.from_numpy(np.full(len(flat), 0, np.float32))]
    sizes = [1 << bit for bit in reversed(range(len(flat).bit_length())) if len(flat) >> bit & 1]
    with torch.cuda.device(flat.device):  # This thread's is GPU 0.
        return [torch.empty(size, dtype=flat.dtype, pin_memory=True) for size in sizes]


def _within(blocks: list[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    for block in blocks:
        if start < len(block) and stop > 0:
            yield from block[max(start, 0) : stop].split(_FETCHED_AT_ONCE)
        start, stop = start - len(block), stop - len(block)


def _stored_shape(shard: Shard) -> tuple[int, ...]:
    """A whole row-major tensor keeps its shape; anything else is flat, so it cannot be mistaken for one."""
    whole = len(shard.span) == math.prod(shard.shape)
    return shard.shape if whole and not shard.column_major else (len(shard.span),)


def _unbroken_runs(owned: OptimizerShard) -> Iterator[tuple[int, int]]:
    """The ranges of the flat tensors that hold shards rather than padding."""
    start = stop = 0
    for shard, offset in owned.shards:
        if offset != stop:
            if stop > start:
                yield start, stop
            start = offset
        stop = offset + len(shard.span)
    yield start, stop
