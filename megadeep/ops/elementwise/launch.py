"""What the launches share."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from megadeep.ops.fused_norm.launch import Tensors

_ROWS_PER_GROUP = 32  # keeps the partial sums small beside the rows
_MOST_GROUPS = 1024


class Launcher(Protocol):
    """What these kernels need of a device."""

    @property
    def empty(self) -> Callable[..., Tensor]: ...
    def launch(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None: ...


def row_groups(rows: int) -> int:
    """Returns the number of groups of rows in which a bias's gradient is summed.

    It depends on the rows alone, so the result is bit-equal for any number of threads or multiprocessors.
    """
    return min(-(-rows // _ROWS_PER_GROUP), _MOST_GROUPS)


def bias_buffers(launcher: Launcher, of_bias: Tensor | None, groups: int, length: int) -> Tensors:
    """The fields of `BiasGradient`."""
    if of_bias is None:
        return None, None
    require(of_bias, (length,), torch.float32)
    return of_bias, launcher.empty(of_bias, (groups, length))


def require(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if x.shape != shape or x.dtype != dtype or not x.is_contiguous():
        raise ValueError(f"the kernel needs contiguous {dtype} {shape}, not {x.dtype} {tuple(x.shape)}")
