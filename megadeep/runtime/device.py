"""Chooses this rank's device, and reports its memory and its peak speed."""

import os
import re
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from megadeep.checkpoint.host_memory import available_bytes
from megadeep.errors import RunError, UserError
from megadeep.runtime.launch import Launch, has_gpu_driver, usable_cores
from megadeep.text import byte_size
from megadeep.world import World

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches whole words counts.
_PEAK_BF16 = {"GB300": 2500, "GB200": 2500, "B300": 2250, "B200": 2250, "GH200": 989, "H200 NVL": 835}
_PEAK_BF16 |= {"H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "A100": 312}
_PEAK_BF16 |= {"RTX 4090$": 165}  # not the laptops' chip
_SLURM_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_LEAST_CORES_PER_GPU = 4  # for the launching thread, autograd's, NCCL's proxy and the data reader
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


@contextmanager
def many_gpu_queues() -> Iterator[None]:
    """Asks CUDA for 32 hardware queues. Enter it before CUDA starts.

    The default is 8, and streams that share a queue wait for each other.
    """
    if ours := _QUEUES not in os.environ:
        os.environ[_QUEUES] = "32"
    try:
        yield
    finally:
        if ours:
            os.environ.pop(_QUEUES, None)


def choose_device(requested: str, launch: Launch, setting: str = "run.device") -> torch.device:
    """Selects and starts this rank's device.

    A host's fault raises `RunError`, which a scheduler may retry elsewhere. A wrong setting raises
    `UserError`.
    """
    if requested == "cpu":
        return torch.device("cpu")
    place = f"rank {launch.rank} on {socket.gethostname()}"
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if torch.version.cuda and has_gpu_driver() and not hidden:
            raise RunError(f"CUDA does not start for {place}: {_cuda_error()}. {setting}=cpu runs without it")
        if requested == "auto":
            return torch.device("cpu")
        failure = RunError if launch.size > 1 else UserError
        raise failure(f"{setting}=cuda, but torch {torch.__version__} finds no CUDA device for {place}")
    index, count = 0 if _bound_by_slurm(launch) else launch.local_rank, torch.cuda.device_count()
    if index >= count:
        raise RunError(
            f"{socket.gethostname()} runs {launch.local_size} ranks but has {count} GPU(s); "
            f"start fewer, or set {setting}=cpu"
        )
    try:
        torch.cuda.set_device(index)
        torch.zeros(1, device=torch.device("cuda", index))  # A GPU may be listed, and still be busy or lost.
    except RuntimeError as error:
        raise RunError(f"GPU {index} does not start for {place}: {_first_line(error)}") from None
    return torch.device("cuda", index)


def _cuda_error() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _first_line(error)
    return "the driver shows no device"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _bound_by_slurm(launch: Launch) -> bool:
    """Whether each task of this host sees only a GPU of its own."""
    bound = any(not os.environ.get(name, "none").endswith("none") for name in _SLURM_BINDINGS)
    return bound and launch.local_size > 1 and torch.cuda.device_count() == 1


def device_warnings(requested: str, device: torch.device, launch: Launch) -> Iterator[str]:
    """Yields a warning for each condition that would make this rank far slower than its hardware."""
    if device.type == "cpu":
        if requested == "auto" and has_gpu_driver():
            why = "CUDA_VISIBLE_DEVICES hides its GPUs" if torch.version.cuda else "this torch has no CUDA"
            yield f"running on the CPU, though the host has a GPU driver: {why}"
        return
    if _bound_by_slurm(launch):
        yield (
            "Slurm shows each rank only its own GPU, so NCCL may fail, or use PCIe in place of NVLink; "
            "give srun --gpu-bind=none"
        )
    if launch.size > 1 and os.environ.get(_QUEUES) == "1":
        yield f"{_QUEUES}=1, which Megatron-LM needs, makes megadeep's kernels wait for transfers; unset it"
    if "SLURM_JOB_ID" in os.environ and (cores := usable_cores()) < _LEAST_CORES_PER_GPU:
        yield f"a rank has {cores} core(s), too few to keep its GPU busy; raise Slurm's --cpus-per-task"


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_bytes()


class GpuMemory(NamedTuple):
    """A GPU's memory in bytes, after its rank has built the model and NCCL has allocated its buffers."""

    free: int
    outside_torch: int  # what CUDA, NCCL and other processes hold
    total: int
    rank: int

    def __str__(self) -> str:
        return (
            f"{byte_size(self.free)} of {byte_size(self.total)} free on the fullest GPU, that of rank "
            f"{self.rank}; CUDA, NCCL and other processes hold {byte_size(self.outside_torch)} there"
        )


def fullest_gpu(device: torch.device, world: World) -> GpuMemory | None:
    """Returns the memory of the job's GPU that has least free, or None on CPUs. Collective."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved(device)
    return min(world.all_gather(GpuMemory(free, outside_torch, total, world.rank)))


def peak_memory(device: torch.device, reserved: bool = False) -> int:
    """Returns this rank's peak bytes. `reserved` includes the allocator's pools, which CUDA graphs use."""
    if device.type == "cuda":
        return (torch.cuda.max_memory_reserved if reserved else torch.cuda.max_memory_allocated)(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the device's peak FLOP/s, for computing MFU, or None if it is unknown."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = torch.cuda.get_device_name(device)
    if "MIG" in name:  # A slice of a GPU bears the whole one's name.
        return None
    return next((1e12 * peak for model, peak in _PEAK_BF16.items() if re.search(rf"\b{model}\b", name)), None)
