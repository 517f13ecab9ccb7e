"""The file that one rank contributes to a checkpoint: the elements it owns, and no others."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megadeep.checkpoint.files import FLOAT_BYTES, safetensors_header, write_durably
from megadeep.checkpoint.manifest import stored_name
from megadeep.optim.state import KINDS, OptimizerShard
from megadeep.parallel.shard import Shard

_FETCHED_AT_ONCE = 1 << 24  # elements brought from a device for one write
State = list[dict[str, Tensor]]


class Contribution(NamedTuple):
    """The manifest's entries for one rank's file."""

    files: dict[str, dict[str, Any]]
    tensors: dict[str, dict[str, Any]]


class RankFile:
    def __init__(self, rank: int, optimizer_shards: list[OptimizerShard]) -> None:
        self.name = f"rank-{rank:05d}.safetensors"
        self.optimizer_shards = [owned for owned in optimizer_shards if owned.primary and owned.shards]
        self.live: State = [owned.state for owned in self.optimizer_shards]
        self.state_bytes = FLOAT_BYTES * sum(len(flat) for state in self.live for flat in state.values())
        self._copy: State | None = None

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def reserve_copy(self) -> None:
        """Touching fresh pages takes ten times as long as copying into them, so it is done once, ahead."""
        self._copy = [
            {kind: torch.from_numpy(np.full(len(flat), 0, np.float32)) for kind, flat in state.items()}
            for state in self.live
        ]

    def snapshot(self) -> State:
        assert self._copy is not None
        for copy, state in zip(self._copy, self.live, strict=True):
            for kind, flat in state.items():
                copy[kind].copy_(flat)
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
            optimizer = owned.optimizer
            for shard, _ in owned.shards:
                offsets = [starts[stored_name(shard.name, kind)] for kind in KINDS[optimizer]]
                tensors[shard.name] = {
                    "shape": shard.shape,
                    "order": "columns" if shard.column_major else "rows",
                    "pieces": [(self.name, shard.span.start, shard.span.stop, offsets)],
                    "optimizer": optimizer,
                }
        return Contribution({self.name: {"size": size, "checksums": checksums}}, tensors)

    def _order(self) -> list[tuple[str, int]]:
        """Kinds and optimizer shards as the file has them. The weights come first, to be read alone."""
        kinds = dict.fromkeys(kind for kinds in KINDS.values() for kind in kinds)
        return [(kind, index) for kind in kinds for index, state in enumerate(self.live) if kind in state]

    def _chunks(self, header: bytes, state: State) -> Iterator[bytes | memoryview]:
        yield header
        for kind, index in self._order():
            for start, stop in _unbroken_runs(self.optimizer_shards[index]):
                for part in state[index][kind][start:stop].split(_FETCHED_AT_ONCE):
                    yield part.cpu().numpy().data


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
