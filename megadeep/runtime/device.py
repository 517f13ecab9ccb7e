"""This rank's device: which one it is, its memory and its peak speed."""

import os
import resource
import sys

import torch

from megadeep.checkpoint.host_memory import available_bytes
from megadeep.errors import UserError
from megadeep.runtime.launch import Launch

# Dense bf16 operations per second, from the makers' data sheets. The first name that matches counts.
_PEAK_BF16_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12}
_PEAK_BF16_FLOPS |= {"H200": 989e12, "A100": 312e12}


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
