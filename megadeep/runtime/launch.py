"""Reads this process's rank from the environment that deepspeed, torchrun or srun has set."""

import ctypes
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from glob import glob

from megadeep.errors import UserError


@dataclass(frozen=True)
class Launch:
    """This process's place in its job. The default is a job of one."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str | None = None  # of rank 0
    port: int = 0


def launch_from(environ: Mapping[str, str]) -> Launch | None:
    """Reads a launcher's environment variables. Returns None if no launcher started this process."""
    try:
        if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= environ.keys():
            rank, size, local_rank = (int(environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            local_size = int(environ.get("LOCAL_SIZE") or environ.get("LOCAL_WORLD_SIZE") or size)
            return Launch(
                rank, size, local_rank, local_size, environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
            )
        # A batch script or a single task is not a launcher: it may start its own ranks.
        if int(environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            return _slurm_launch(environ)
    except KeyError as missing:
        raise UserError(f"a launcher started this rank, but did not set {missing.args[0]}") from None
    except ValueError as error:
        raise UserError(f"a launcher's environment variable is not a number: {error}") from None
    return None


def _slurm_launch(environ: Mapping[str, str]) -> Launch:
    size = int(environ["SLURM_STEP_NUM_TASKS"])
    # Jobs that share a node need different ports.
    port = environ.get("MASTER_PORT") or 20000 + int(environ["SLURM_JOB_ID"]) % 10000
    return Launch(
        rank=int(environ["SLURM_PROCID"]),
        size=size,
        local_rank=int(environ["SLURM_LOCALID"]),
        local_size=-(-size // int(environ["SLURM_STEP_NUM_NODES"])),
        address=environ.get("MASTER_ADDR") or first_host(environ["SLURM_STEP_NODELIST"]),
        port=int(port),
    )


def first_host(node_list: str) -> str:
    """Returns the first host of a Slurm node list: `gpu[07-09,12],login1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def has_gpu_driver() -> bool:
    """Whether the host is meant to have GPUs, working or not. It is quicker than loading torch to ask."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return bool(glob("/dev/nvidia*")) or os.path.exists("/dev/kfd")
    return True


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
