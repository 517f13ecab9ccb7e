"""Memory for activations on a CPU.

PyTorch takes it from posix_memalign, and glibc cannot reuse such a block for another of the same size. A deep
model's temporaries then leave as much memory in holes as its saved activations take.
"""

import torch
from torch import Tensor
from torch._C import _from_dlpack
from torch.compiler import is_compiling

from megadeep.ops import native

_CPU = torch.device("cpu")
_DLPACK_TYPES = {torch.float32: (2, 32), torch.float16: (2, 16), torch.bfloat16: (4, 16)}


def empty(
    like: Tensor,
    shape: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
    recycled: bool = False,
) -> Tensor:
    """Contiguous and uninitialised, on `like`'s device. By default it has `like`'s shape and dtype.

    `recycled` is for large tensors: their memory comes from, and goes back to, csrc/cpu/blocks.h.
    """
    shape, dtype = shape or like.shape, dtype or like.dtype
    if not like.is_cpu or is_compiling() or dtype not in _DLPACK_TYPES or native.why_unavailable(_CPU):
        return like.new_empty(shape, dtype=dtype)
    return _from_dlpack(native.extension().allocate(shape, *_DLPACK_TYPES[dtype], recycled))
