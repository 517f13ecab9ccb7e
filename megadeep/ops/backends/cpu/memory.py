"""Memory for activations on a CPU.

PyTorch takes it from posix_memalign, and glibc cannot reuse such a block for another of the same size. A deep
model's temporaries then leave as much memory in holes as its saved activations take.
"""

import torch
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.compat import from_dlpack

_DLPACK_TYPES = {torch.float32: (2, 32), torch.float16: (2, 16), torch.bfloat16: (4, 16)}


def empty(
    like: Tensor,
    shape: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
    recycled: bool = False,
) -> Tensor:
    """Contiguous and uninitialised, on the CPU. By default it has `like`'s shape and dtype.

    `recycled` is for large tensors: their memory comes from, and goes back to, csrc/cpu/blocks.h.
    """
    type_code = _DLPACK_TYPES[dtype or like.dtype]
    return from_dlpack(native.extension().allocate(shape or like.shape, *type_code, recycled))
