"""Which machine is played. The variables are read at each use, so a rank may change them."""

import os
from typing import NamedTuple


class Gpu(NamedTuple):
    """The fields of torch.cuda.get_device_properties. It is a small GPU, so that self-checks are quick."""

    name: str
    major: int
    minor: int
    total_memory: int = 8 << 30
    multi_processor_count: int = 2
    L2_cache_size: int = 1 << 20


_CAPABILITIES = {"V100": (7, 0), "A100": (8, 0), "H100": (9, 0), "B200": (10, 0)}
_MOST_GPUS = 8  # kFakeGuardImplMaxDevices


def gpu():
    model = os.environ.get("STANDIN_GPU", "H100")
    if model not in _CAPABILITIES:
        raise ValueError(f"STANDIN_GPU={model}, but the models are {', '.join(_CAPABILITIES)}")
    return Gpu(f"NVIDIA {model} (stand-in)", *_CAPABILITIES[model])


def gpu_count():
    present = min(int(os.environ.get("STANDIN_GPUS", _MOST_GPUS)), _MOST_GPUS)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return len([index for index in visible.split(",") if index.isdigit() and int(index) < present])


def cuda_starts():
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "0"
    return os.environ.get("STANDIN_BROKEN_RANK") not in ("all", rank)


def has_nccl2():
    return "STANDIN_NCCL2" in os.environ
