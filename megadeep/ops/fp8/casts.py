"""A device's casts to and from FP8, by the formulas or by the extension's kernels."""

import torch
from torch import Tensor

from megadeep.ops.activations import ACTIVATIONS, Activation
from megadeep.ops.elementwise.activation import KINDS
from megadeep.ops.elementwise.launch import Launcher, bias_buffers, require
from megadeep.ops.fp8 import formulas
from megadeep.ops.fp8.formulas import MULTIPLE, Rows
from megadeep.ops.fp8.handover import attach

_MOST_GROUPS = 1024


class Matrices:
    """bf16 matrices of one shape, each stored by rows, somewhere in one flat tensor."""

    def __init__(self, flat: Tensor, starts: list[int], shape: tuple[int, int]) -> None:
        self.flat, self.starts, self.shape = flat, starts, shape
        self.offsets = torch.tensor(starts, device=flat.device)


class Casts:
    """In plain PyTorch, where no cast is fused."""

    def rows(self, x: Tensor) -> Rows:
        return formulas.cast(x)

    def matrices(self, source: Matrices, transposed: bool, out: Rows) -> None:
        """Writes the casts of the matrices, or of their transposes, back to back."""
        (rows, width), count = source.shape, len(source.starts)
        for start, values, scales in zip(source.starts, *(each.chunk(count) for each in out), strict=True):
            matrix = source.flat[start : start + rows * width].view(rows, width)
            found = formulas.cast(matrix.t() if transposed else matrix)
            values.copy_(found.values)
            scales.copy_(found.scales)

    def widen(self, rows: Rows) -> Tensor:
        return formulas.widen(rows)

    def activation(self, name: str) -> Activation:
        """For a feed-forward whose GEMMs are FP8. Only such a GEMM may read what its `kernel` returns."""
        return ACTIVATIONS[name]


class NativeCasts(Casts):
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def rows(self, x: Tensor) -> Rows:
        x = x.contiguous()
        rows, width = _checked_shape(x)
        out = Rows.empty(x, rows, width)
        self.launcher.launch("fp8_cast", (1, rows, width, False), (x, None, *out))
        return out

    def matrices(self, source: Matrices, transposed: bool, out: Rows) -> None:
        numbers = len(source.starts), *source.shape, transposed
        self.launcher.launch("fp8_cast", numbers, (source.flat, source.offsets, *out))

    def widen(self, rows: Rows) -> Tensor:
        """Only on a CPU."""
        out = self.launcher.empty(rows.values, dtype=torch.bfloat16)
        self.launcher.launch("fp8_widen", tuple(out.shape), (*rows, out))
        return out

    def activation(self, name: str) -> Activation:
        launcher, inputs_each = self.launcher, 2 if name == "swiglu" else 1

        def numbers_of(x: Tensor) -> tuple[int, ...]:
            rows, x_width = _checked_shape(x, MULTIPLE * inputs_each)
            return rows, _row_groups(rows, x_width // inputs_each), True, KINDS[name], x_width // inputs_each

        def kernel(x: Tensor) -> Tensor:
            rows, *_, width = numbers = numbers_of(x)
            cast = Rows.empty(x, rows, width)
            launcher.launch("fp8_activation", numbers, (x, None, None, None, None, None, *cast))
            return attach(cast.values.detach(), cast)

        def redo(x: Tensor, grad: Tensor, of_bias: Tensor | None) -> tuple[Tensor, Tensor]:
            rows, groups, *_, width = numbers = numbers_of(x)
            require(grad, (rows, width), x.dtype)
            out, cast = launcher.empty(grad), Rows.empty(x, *x.shape)
            grad_x = grad if inputs_each == 1 else launcher.empty(x)
            bias = bias_buffers(launcher, of_bias, groups, x.shape[1])
            launcher.launch("fp8_activation", numbers, (x, out, grad, grad_x, *bias, *cast))
            return out, attach(grad_x, cast)

        return Activation(ACTIVATIONS[name].formula, redo, kernel)


def _checked_shape(x: Tensor, multiple: int = MULTIPLE) -> tuple[int, int]:
    rows, width = x.shape
    require(x, (rows, width), torch.bfloat16)
    if width % multiple:
        raise ValueError(f"a cast to FP8 needs a width that is a multiple of {multiple}, not {width}")
    return rows, width


def _row_groups(rows: int, width: int) -> int:
    """A GPU gives each group one block. Narrower rows make smaller blocks, so more are needed to fill it."""
    return min(-(-rows // min(max(width // 256, 8), 32)), _MOST_GROUPS)
