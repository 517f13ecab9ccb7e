"""Noticing, before any memory is taken, a run that cannot fit."""

import socket
from collections.abc import Callable, Sequence

import psutil
import torch

from megadeep.checkpoint.host_memory import available_bytes
from megadeep.config.layout import Layout
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.plan.memory import rank_memory
from megadeep.plan.summary import setting_of
from megadeep.runtime.device import free_memory
from megadeep.text import byte_size
from megadeep.world import World


def check_memory(
    config: Config,
    spec: ModelSpec,
    layout: Layout,
    device: torch.device,
    world: World,
    warn: Callable[[str], None],
) -> None:
    """Refuses a model whose state alone is too large, and warns if the estimated peak is."""
    stage, on_gpu = layout.index(world.rank, "pipeline"), device.type == "cuda"
    memory = rank_memory(setting_of(config, spec, layout, on_gpu), stage)
    state, peak = memory.state, memory.peak
    if on_gpu:
        place = f"the GPU of rank {world.rank}"
        room = total = torch.cuda.mem_get_info(device)[1]
    else:
        place, room = f"the host {socket.gethostname()}", free_memory(device)
        total = psutil.virtual_memory().total + psutil.swap_memory().total
        peak -= psutil.Process().memory_info().rss
    states, peaks = zip(*world.all_gather(((place, state, total), (place, peak, room))), strict=True)
    host = f"the host {socket.gethostname()}"
    pinned = world.all_gather((host, memory.offloaded, available_bytes())) if config.parallel.offload else []
    advice = "`megadeep plan --devices N` lists the layouts that fit"

    def refuse() -> None:
        if pinned and (lack := _worst(pinned)):
            raise UserError(
                f"the state that parallel.offload keeps in host memory cannot fit: {lack}; {advice}"
            )
        if lack := _worst(states):
            shape = f"model.layers={config.model.layers}, model.hidden={config.model.hidden}"
            if experts := config.model.experts:
                shape += f", model.experts.count={experts.count} over parallel.expert={layout.expert}"
            raise UserError(f"the weights and optimizer state ({shape}) cannot fit: {lack}; {advice}")

    world.together(refuse)
    if lack := _worst(peaks):
        warn(f"this run is unlikely to fit: by estimate, {lack}; {advice}")


def _worst(ranks: Sequence[tuple[str, int, int]]) -> str | None:
    """Each rank gives the name of its memory, which several may share, its need, and the room there."""
    needs: dict[str, int] = {}
    for place, need, _ in ranks:
        needs[place] = needs.get(place, 0) + need
    rooms = {place: room for place, _, room in ranks}
    place = max(needs, key=lambda place: needs[place] - rooms[place])
    if needs[place] <= rooms[place]:
        return None
    return f"{place} needs {byte_size(needs[place])} and has {byte_size(rooms[place])}"
