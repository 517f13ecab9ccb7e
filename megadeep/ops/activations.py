"""The feed-forward activations. Each can redo its output in the backward pass, so it need not be saved."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    formula: Callable[[Tensor], Tensor]
    redo: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """From x and the output's gradient, which it may overwrite: the output, and x's gradient."""
    kernel: Callable[[Tensor], Tensor]
    """The formula, outside autograd."""


def _redo_gelu(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return F.gelu(x), torch.ops.aten.gelu_backward(grad, x)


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


ACTIVATIONS = {
    "gelu": Activation(F.gelu, _redo_gelu, F.gelu),
    "relu": Activation(F.relu, _redo_relu, F.relu),
    "swiglu": Activation(_swiglu, _redo_swiglu, _swiglu),
}
