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


def empty(like: Tensor, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous and uninitialised, on `like`'s device. By default it has `like`'s shape and dtype."""
    shape, dtype = shape or like.shape, dtype or like.dtype
    if not like.is_cpu or torch.compiler.is_compiling():
        return like.new_empty(shape, dtype=dtype)
    if (count := math.prod(shape)) < _LEAST_ELEMENTS:
        return like.new_empty(shape, dtype=dtype)
    block = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    offset = -addressof(c_char.from_buffer(block.data)) % _ALIGNMENT
    # Not view(): autograd forbids in-place changes to a view that a custom function returns.
    return torch.frombuffer(block, dtype=dtype, count=count, offset=offset).resize_(shape)
