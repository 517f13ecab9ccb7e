"""Choosing this rank's device, precision and kernels, and joining the other ranks."""

import os
import resource
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megadeep import ops
from megadeep.checkpoint.host_memory import available_bytes
from megadeep.config.model import ModelConfig
from megadeep.config.training import RunConfig
from megadeep.errors import RunError, UserError
from megadeep.parallel.world import World
from megadeep.train.environment import Launch, usable_cores
from megadeep.train.rendezvous import fresh_store

# Dense bf16 operations per second, from the makers' data sheets. The first name that matches counts.
_PEAK_BF16_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12}
_PEAK_BF16_FLOPS |= {"H200": 989e12, "A100": 312e12}
_SOCKETS_PER_RANK = 8


def choose_device(requested: str, launch: Launch, setting: str = "run.device") -> torch.device:
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"{setting}=cuda, but torch {torch.__version__} finds no CUDA device")
    count = torch.cuda.device_count()
    if count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # Each task sees only its own.
        return torch.device("cuda", 0)
    if launch.local_rank >= count:
        raise UserError(
            f"this host runs {launch.local_size} ranks but has {count} GPU(s); or set run.device=cpu"
        )
    return torch.device("cuda", launch.local_rank)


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


def choose_dtype(precision: str, device: torch.device, world: World) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    everywhere = not world.max([not has_bf16])[0]
    if precision == "bf16" and device.type == "cuda" and not everywhere:
        raise UserError("train.precision=bf16, but a GPU of this job has no bf16")
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and everywhere) else torch.float32


def choose_kernels(
    requested: str,
    model: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    world: World,
    warn: Callable[[str], None],
) -> ops.KernelStatus:
    """Native on all ranks, or on none."""
    statuses = world.all_gather(ops.check_kernels(device, model.hidden, dtype, requested, model.norm))
    lacking = [(rank, status) for rank, status in enumerate(statuses) if status.backend != "native"]
    if not lacking or requested == "torch":
        return statuses[0]
    rank, status = lacking[0]
    reason = status.reason if len(lacking) == world.size else f"on rank {rank}, {status.reason}"
    if requested == "native":
        raise (UserError if status.self_check == "not run" else RunError)(f"run.kernels=native, but {reason}")
    warn(f"all ranks run on plain PyTorch, which is slower: {reason}")
    return status._replace(reason=reason)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_bytes()


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    return next((flops for model, flops in _PEAK_BF16_FLOPS.items() if model in name), None)
