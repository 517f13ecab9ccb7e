"""Checking that the ranks' copies of each parameter still hold the same bits."""

from collections import defaultdict
from collections.abc import Hashable
from typing import TypeVar

import torch
from torch import Tensor

from megadeep.errors import RunError
from megadeep.optim.buffers import PARAMETER_ALIGNMENT
from megadeep.optim.memory import HeldMemory
from megadeep.parallel.mesh import Mesh
from megadeep.world import World

Key = TypeVar("Key", bound=Hashable)


def audit(buffers: list[HeldMemory], mesh: Mesh, world: World) -> None:
    """Compares the replicas' checksums. If they differ, all ranks raise, naming a parameter and each side."""
    held = {}
    for each in buffers:
        buffer, parameter_group = each.buffer, each.buffer.parameter_group
        is_whole = each.placement.pooled_weights is None
        copies = (
            buffer.key,
            None if parameter_group.shared_by_stages else mesh.index("pipeline"),
            mesh.index("tensor") if parameter_group.split else None,
            mesh.index("expert") if parameter_group.routed else None,
            first := 0 if is_whole else each.first,
        )
        held[copies] = buffer, each.weights if is_whole else each.own_weights, first
    disagreement = _first_disagreement({key: _checksum(found[1]) for key, found in held.items()}, world)
    if disagreement is None:
        return
    by_name = {}
    if disagreement[0] in held:
        buffer, memory, first = held[disagreement[0]]
        stops = [offset for _, offset in buffer.slots[1:]] + [buffer.numel]
        for (slot, start), stop in zip(buffer.slots, stops, strict=True):
            part = memory[max(0, start - first) : max(0, stop - first)]
            by_name[" or ".join(shard.name for shard in slot.shards)] = _checksum(part)
    name, sides = _first_disagreement(by_name, world) or disagreement
    ranks = " against ".join(f"rank(s) {', '.join(map(str, side))}" for side in sides)
    raise RunError(f"the copies of {name} have drifted apart: {ranks}. This state was not saved")


def _checksum(memory: Tensor) -> int:
    """Chunks are weighted by their place, so that errors of opposite sign do not cancel."""
    chunks = memory.view(-1, PARAMETER_ALIGNMENT).view(torch.int64).sum(dim=1)
    return int((chunks * (2 * torch.arange(len(chunks), device=memory.device) + 1)).sum())


def _first_disagreement(checksums: dict[Key, int], world: World) -> tuple[Key, list[list[int]]] | None:
    sides: dict[Key, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, theirs in enumerate(world.all_gather(checksums)):
        for key, checksum in theirs.items():
            sides[key][checksum].append(rank)
    return next(((key, list(ranks.values())) for key, ranks in sides.items() if len(ranks) > 1), None)
