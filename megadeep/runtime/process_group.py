"""Creates the job's process group, and destroys it at the end."""

import os
import resource
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from megadeep.config.training import RunConfig
from megadeep.errors import RunError, UserError
from megadeep.runtime.launch import Launch, usable_cores
from megadeep.runtime.rendezvous import fresh_store
from megadeep.world import World

_SOCKETS_PER_RANK = 8
_LEAVING_SECONDS = 60
# Without these, each of N ranks reads N records of 8N bytes, one at a time, from rank 0's store.
_GLOO_START_UP = {"GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER": "1", "GLOO_ENABLE_STORE_V2_API": "1"}
# NCCL would register a captured collective's buffers with its peers. A capture could then hang when another
# rank's has failed, and with expandable segments a replay reads freed memory.
_DEFAULTS = _GLOO_START_UP | {"NCCL_GRAPH_REGISTER": "0"}
_LAZY_FROM_RANKS = 512  # From here on, a rank connects only to those that it talks to.
_VARIABLES = ("DS_ACCELERATOR", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCH_GLOO_LAZY_INIT")


@contextmanager
def joined(launch: Launch, device: torch.device, run: RunConfig) -> Iterator[World]:
    """Calls `join_world`, and afterwards leaves the group and restores the process's global settings."""
    if torch.__version__ < "2.8.0.dev0":  # The package names no version, so that pip never replaces torch.
        raise UserError(f"megadeep needs torch 2.8 or newer, not {torch.__version__}")
    if dist.is_initialized():
        raise UserError("torch.distributed is initialised already; megadeep sets up its own process group")
    variables = {name: os.environ.get(name) for name in (*_VARIABLES, *_DEFAULTS)}
    threads, policy, status = torch.get_num_threads(), os.sched_getscheduler(0), 1
    excepthook = sys.excepthook  # torch wraps it
    timeout = distributed_c10d.default_pg_timeout
    try:
        yield join_world(launch, device, run)
        status = 0
    finally:
        if dist.is_initialized():
            _leave(status)
        torch.set_num_threads(threads)
        sys.excepthook, distributed_c10d.default_pg_timeout = excepthook, timeout
        with suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ |= {} if value is None else {name: value}


def join_world(launch: Launch, device: torch.device, run: RunConfig | None = None) -> World:
    """Joins the other ranks. Tensors on a GPU then travel by NCCL, and those on the CPU by gloo."""
    # DeepSpeed reads these two when it is imported.
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else launch.local_rank)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if launch.size >= _LAZY_FROM_RANKS:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // launch.local_size)))
    if device.type == "cpu" and launch.local_size > 1:
        # Where ranks share cores, gloo's threads would preempt a lock's holder and then spin on the lock.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    run = run or RunConfig.by_default()
    # Later groups, DeepSpeed's too, inherit the back end and this timeout. It is longer than the heartbeat's
    # limits, because the heartbeat explains a hang better.
    timeout = timedelta(seconds=2 * max(run.stall_seconds, run.silence_seconds) + 60)
    distributed_c10d.default_pg_timeout = timeout
    backend = f"cpu:gloo,cuda:{nccl_backend()}" if device.type == "cuda" else "gloo"
    if launch.size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        _rendezvous(backend, launch, run, timeout)
    return World(launch.rank, launch.size)


def nccl_backend() -> str:
    """Returns the name of torch's older NCCL back end, which connects ranks only when they first communicate.

    From torch 2.14 on, "nccl" can stand for a newer one, which connects each group when it is created.
    """
    return "nccl-legacy" if dist.is_backend_available("nccl-legacy") else "nccl"


def _rendezvous(backend: str, launch: Launch, run: RunConfig, timeout: timedelta) -> None:
    """Initialises the process group. Joining may take `run.join_seconds`, and later collectives `timeout`."""
    os.environ |= {"MASTER_ADDR": str(launch.address), "MASTER_PORT": str(launch.port)}
    _allow_connections(launch.size)
    patience = timedelta(seconds=run.join_seconds)
    try:
        store = fresh_store(launch, run.join_seconds)
        if hasattr(dist.ProcessGroup, "set_timeout"):
            dist.init_process_group(backend, None, patience, launch.size, launch.rank, store)
            distributed_c10d._get_default_group().set_timeout(timeout)
        else:  # On torch 2.8 gloo keeps a group's first timeout, so a trial group finds who cannot connect.
            trial = dist.ProcessGroupGloo(
                dist.PrefixStore("trial", store), launch.rank, launch.size, patience
            )
            dist.init_process_group(backend, None, timeout, launch.size, launch.rank, store)
            del trial  # Only now has every rank finished connecting to it.
    except (RuntimeError, TimeoutError) as error:
        reason = str(error).partition("\n")[0]
        if "gloo" in reason.lower():
            reason += "; set GLOO_SOCKET_IFNAME to the network card that joins the hosts"
        raise RunError(
            f"rank {launch.rank} on {socket.gethostname()} could not meet the other ranks at "
            f"{launch.address}:{launch.port} (run.join_seconds={run.join_seconds:g}): {reason}"
        ) from None


def process_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def destroy_groups_but(lasting: list[dist.ProcessGroup]) -> None:
    """Destroys all other process groups, in order of creation, to free their sockets and GPU memory."""
    for group in process_groups():
        if group not in lasting:
            dist.destroy_process_group(group)


def _allow_connections(ranks: int) -> None:
    """Raises the limit on open files, usually 1,024, because each group keeps a socket to each member."""
    needed, most = 256 + _SOCKETS_PER_RANK * ranks, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= most < needed:
        raise RunError(f"{ranks} ranks need {needed:,} open files each, but `ulimit -Hn` allows {most:,}")
    with suppress(ValueError, OSError):  # "Unlimited" is not always accepted.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _leave(status: int) -> None:
    """Destroys the process group, and exits if NCCL hangs in that, since the heartbeat has stopped."""
    giving_up = threading.Timer(_LEAVING_SECONDS, os._exit, [status])
    giving_up.start()
    try:
        dist.destroy_process_group()
    finally:
        giving_up.cancel()
        giving_up.join()
