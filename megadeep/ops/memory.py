"""Memory for the trainer's activations.

On a CPU, PyTorch takes it from posix_memalign, and glibc cannot reuse such a block for another of the same
size. A deep model's temporaries then leave as much memory in holes as its saved activations take.
"""

import math
from ctypes import addressof, c_char

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
_LEAST_ELEMENTS = 2048  # Small holes are filled anyway, and PyTorch's own call is quicker.
_STAND_INS = {4: np.float32, 2: np.int16}  # by size, as numpy has no bf16


def empty(like: Tensor, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous and uninitialised, on `like`'s device. By default it has `like`'s shape and dtype."""
    shape, dtype = shape or like.shape, dtype or like.dtype
    if not like.is_cpu or torch.compiler.is_compiling():
        return like.new_empty(shape, dtype=dtype)
    if dtype.itemsize not in _STAND_INS or (count := math.prod(shape)) < _LEAST_ELEMENTS:
        return like.new_empty(shape, dtype=dtype)
    block = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    offset = -addressof(c_char.from_buffer(block.data)) % _ALIGNMENT
    tensor = torch.from_numpy(np.ndarray(shape, _STAND_INS[dtype.itemsize], block, offset))
    return tensor if dtype == torch.float32 else tensor.view(dtype).detach()
