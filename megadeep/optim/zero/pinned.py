"""Host memory that a GPU can read and write while the host does something else."""

import math
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from megadeep.errors import RunError
from megadeep.text import byte_size


def host_zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat tensor on the host, which is pinned if `device` is a GPU.

    PyTorch's own pinned memory comes in powers of two, which could double what offload takes.
    """
    if device.type != "cuda":
        return torch.zeros(count, dtype=dtype)
    size = math.ceil(count * dtype.itemsize / mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_DONTFORK)  # A user's fork would copy all pinned pages at once.
    pages, runtime = np.frombuffer(mapping, np.uint8), torch.cuda.cudart()
    try:
        torch.cuda.check_error(runtime.cudaHostRegister(pages.ctypes.data, size, 0))
    except RuntimeError as error:
        raise RunError(
            f"parallel.offload cannot pin {byte_size(size)} more of host memory: {error}"
        ) from None
    weakref.finalize(pages, runtime.cudaHostUnregister, pages.ctypes.data).atexit = False
    return torch.from_numpy(pages).view(dtype)[:count]
