"""The warning, before any memory is taken, about a run that cannot fit."""

import socket

import psutil
import torch

from megadeep.config.whole import Config
from megadeep.model.cuts import plan_ranks
from megadeep.model.spec import ModelSpec
from megadeep.parallel.layout import Layout
from megadeep.parallel.world import World
from megadeep.plan.memory import rank_memory
from megadeep.plan.summary import setting_of
from megadeep.runtime.device import free_memory
from megadeep.text import byte_size


def fit_warning(
    config: Config, spec: ModelSpec, layout: Layout, device: torch.device, world: World
) -> str | None:
    stage, on_gpu = layout.stage_of(world.rank), device.type == "cuda"
    setting = setting_of(config, spec, layout.data, on_gpu)
    need = rank_memory(setting, stage, plan_ranks(spec, config.parallel)[stage]).peak
    if on_gpu:
        place, room = f"the GPU of rank {world.rank}", torch.cuda.mem_get_info(device)[1]
    else:
        place, room = f"the host {socket.gethostname()}", free_memory(device)
        need -= psutil.Process().memory_info().rss
    return _worst(world.all_gather((place, need, room)))


def _worst(ranks: list[tuple[str, int, int]]) -> str | None:
    """Each rank gives the name of its memory, which several may share, its need, and the room there."""
    needs: dict[str, int] = {}
    for place, need, _ in ranks:
        needs[place] = needs.get(place, 0) + need
    rooms = {place: room for place, _, room in ranks}
    place = max(needs, key=lambda place: needs[place] - rooms[place])
    if needs[place] <= rooms[place]:
        return None
    return (
        f"this run is unlikely to fit: {place} needs an estimated {byte_size(needs[place])} and has "
        f"{byte_size(rooms[place])}; `megadeep plan --devices N` lists the layouts that fit"
    )
