"""The feed-forward activations. Each can redo its output in the backward pass, so it need not be saved."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    formula: Callable[[Tensor], Tensor]
    redo: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
    """From x and the output's gradient, which it may overwrite: the output, and x's gradient.

    It adds that gradient's column sums to the third argument, the fp32 gradient of a bias in x.
    """
    kernel: Callable[[Tensor], Tensor]
    """The formula, outside autograd."""


def _redo_gelu(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return F.gelu(x), torch.ops.aten.gelu_backward(grad, x)


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _redo_gelu_tanh(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return _gelu_tanh(x), torch.ops.aten.gelu_backward(grad, x, approximate="tanh")


def _redo_relu(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return F.relu(x), torch.ops.aten.threshold_backward(grad, x, 0)


def _swiglu(x: Tensor) -> Tensor:
    up, gate = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def _redo_swiglu(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    (up, gate), grad_x = x.chunk(2, dim=-1), torch.empty_like(x)
    opening, (grad_up, grad_gate) = F.silu(gate), grad_x.chunk(2, dim=-1)
    torch.mul(grad, opening, out=grad_up)
    torch.ops.aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=grad_gate)
    return opening.mul_(up), grad_x


def _plain(
    formula: Callable[[Tensor], Tensor], redo: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Activation:
    def redo_with_bias(x: Tensor, grad: Tensor, of_bias: Tensor | None) -> tuple[Tensor, Tensor]:
        out, grad_x = redo(x, grad)
        if of_bias is not None:
            of_bias.add_(grad_x.sum(dim=0, dtype=torch.float32))
        return out, grad_x

    return Activation(formula, redo_with_bias, formula)


ACTIVATIONS = {
    "gelu": _plain(F.gelu, _redo_gelu),
    "gelu-tanh": _plain(_gelu_tanh, _redo_gelu_tanh),
    "relu": _plain(F.relu, _redo_relu),
    "swiglu": _plain(_swiglu, _redo_swiglu),
}
