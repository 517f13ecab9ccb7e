"""The speed of every link that a layout uses, with all links of a kind busy at once, as in training."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.config.layout import AXES, Layout
from megadeep.parallel.mesh import Mesh
from megadeep.world import World

_PAYLOAD_BYTES = {"cpu": 1 << 22, "cuda": 1 << 27}
_REPEATS = 5
Exchange = Callable[[Tensor], bool]  # says whether the right values arrived


def measure_links(layout: Layout, device: torch.device, world: World) -> list[dict[str, Any]]:
    """Measures each link of the layout. All ranks must call it, and each gets all the records."""
    found, mesh = [], Mesh(layout, world.rank)
    for axis in (axis for axis in reversed(AXES) if axis != "pipeline"):
        if (count := mesh.size(axis)) > 1:
            summing = _summing(mesh.group(axis), count)
            found.append(_measure(axis, mesh.members(axis), summing, 2 * (count - 1) / count, device))
    line, stage = mesh.members("pipeline"), mesh.index("pipeline")
    for turn in (0, 1):  # Each stage talks to one neighbour at a time.
        neighbour = stage + (1 if stage % 2 == turn else -1)
        world.barrier()
        if 0 <= neighbour < len(line):
            peer = line[neighbour]
            found.append(
                _measure("pipeline", sorted([world.rank, peer]), _echoing(world.rank, peer), 2, device)
            )
    merged: dict[tuple[str, ...], dict[str, Any]] = {}
    for link in (link for links in world.all_gather(found) for link in links):
        merged.setdefault((link["kind"], *link["ranks"]), link)["intact"] &= link["intact"]
    return list(merged.values())


def _summing(group: dist.ProcessGroup, count: int) -> Exchange:
    def exchange(ones: Tensor) -> bool:
        dist.all_reduce(ones, group=group)
        return bool((ones == count).all())

    return exchange


def _echoing(rank: int, peer: int) -> Exchange:
    def exchange(ones: Tensor) -> bool:
        if rank < peer:
            dist.send(ones, peer)
        dist.recv(ones.zero_(), peer)
        if rank > peer:
            dist.send(ones, peer)
        return bool((ones == 1).all())

    return exchange


def _measure(
    kind: str, ranks: list[int], exchange: Exchange, passes: float, device: torch.device
) -> dict[str, Any]:
    """`passes` is how often an exchange moves its payload over one link."""
    medians, intact = [], True
    for size in (4, _PAYLOAD_BYTES[device.type]):
        seconds = []
        for _ in range(1 + _REPEATS):
            ones = torch.ones(size // 4, device=device)
            began = time.perf_counter()
            intact &= exchange(ones)  # Reading the result waits for the device.
            seconds.append(time.perf_counter() - began)
        medians.append(statistics.median(seconds[1:]))
    speeds = {"round_trip_seconds": medians[0], "bytes_per_second": passes * size / medians[1]}
    return {"kind": kind, "ranks": ranks, **speeds, "intact": intact}
