"""An activation in one pass, and in one more its output again, its gradient and the bias's before it."""

from torch import Tensor

from megadeep.ops.activations import ACTIVATIONS, Activation
from megadeep.ops.elementwise.launch import Launcher, bias_buffers, require, row_groups
from megadeep.ops.native import IS_BFLOAT16

KINDS = {"gelu": 0, "relu": 1, "swiglu": 2, "gelu-tanh": 3}  # of `Activation` in csrc/elementwise.h


def native_activation(launcher: Launcher, name: str) -> Activation:
    kind, inputs_each = KINDS[name], 2 if name == "swiglu" else 1

    def numbers_and_output(x: Tensor) -> tuple[tuple[int, ...], Tensor]:
        rows, width = x.shape[0], x.shape[1] // inputs_each
        require(x, (rows, inputs_each * width), x.dtype)
        return (rows, row_groups(rows), IS_BFLOAT16[x.dtype], kind, width), launcher.empty(x, (rows, width))

    def kernel(x: Tensor) -> Tensor:
        numbers, out = numbers_and_output(x)
        launcher.launch("activation", numbers, (x, out, None, None, None, None))
        return out

    def redo(x: Tensor, grad: Tensor, of_bias: Tensor | None) -> tuple[Tensor, Tensor]:
        numbers, out = numbers_and_output(x)
        require(grad, out.shape, x.dtype)
        grad_x = grad if inputs_each == 1 else launcher.empty(x)
        bias = bias_buffers(launcher, of_bias, numbers[1], x.shape[1])
        launcher.launch("activation", numbers, (x, out, grad, grad_x, *bias))
        return out, grad_x

    return Activation(ACTIVATIONS[name].formula, redo, kernel)
