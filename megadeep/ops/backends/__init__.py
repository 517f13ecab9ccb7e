"""Each device's kernels behind one object. The layers call it, and know no device."""

import functools

import torch

from megadeep.ops.backends.base import Backend, NativeBackend
from megadeep.ops.backends.cpu import CpuBackend
from megadeep.ops.backends.cuda import CudaBackend


def backend_for(device: torch.device, kernels: str) -> Backend:
    """`kernels` is "native" or "torch"."""
    return native_backend(device) if kernels == "native" else Backend(device)


@functools.cache
def native_backend(device: torch.device) -> NativeBackend:
    return CpuBackend(device) if device.type == "cpu" else CudaBackend(device)
