"""Joining the other ranks."""

import os
import resource
import socket
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megadeep.config.training import RunConfig
from megadeep.errors import RunError
from megadeep.parallel.world import World
from megadeep.runtime.launch import Launch, usable_cores
from megadeep.runtime.rendezvous import fresh_store

_SOCKETS_PER_RANK = 8


def join_world(launch: Launch, device: torch.device, run: RunConfig | None = None) -> World:
    """Tensors on a GPU travel by NCCL, and those on the CPU by gloo."""
    # DeepSpeed reads these two when it is imported.
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else launch.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // launch.local_size)))
    if device.type == "cpu" and launch.local_size > 1 and hasattr(os, "SCHED_BATCH"):
        # Where ranks share cores, gloo's threads would preempt a lock's holder and then spin on the lock.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if launch.size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        _meet(backend, launch, run or RunConfig.by_default())
    return World(launch.rank, launch.size)


def _meet(backend: str, launch: Launch, run: RunConfig) -> None:
    os.environ |= {"MASTER_ADDR": str(launch.address), "MASTER_PORT": str(launch.port)}
    _allow_connections(launch.size)
    patience = timedelta(seconds=run.join_seconds)
    try:
        store = fresh_store(launch, run.join_seconds)
        dist.init_process_group(backend, None, patience, launch.size, launch.rank, store)
    except (RuntimeError, TimeoutError) as error:
        reason = str(error).partition("\n")[0]
        if "gloo" in reason.lower():
            reason += "; set GLOO_SOCKET_IFNAME to the network card that joins the hosts"
        raise RunError(
            f"rank {launch.rank} on {socket.gethostname()} could not meet the other ranks at "
            f"{launch.address}:{launch.port} (run.join_seconds={run.join_seconds:g}): {reason}"
        ) from None
    outlast_heartbeat(run)


def outlast_heartbeat(run: RunConfig) -> None:
    """Lengthens the limits of all process groups so far: the heartbeat has more to say about a hang."""
    for group in dist.distributed_c10d._world.pg_map:
        group.set_timeout(timedelta(seconds=2 * max(run.stall_seconds, run.silence_seconds) + 60))


def _allow_connections(ranks: int) -> None:
    """Each group keeps a socket to each member, which the usual limit of 1,024 open files soon forbids."""
    needed, most = 256 + _SOCKETS_PER_RANK * ranks, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= most < needed:
        raise RunError(f"{ranks} ranks need {needed:,} open files each, but `ulimit -Hn` allows {most:,}")
    with suppress(ValueError, OSError):  # "Unlimited" is not always accepted.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
