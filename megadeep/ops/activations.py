"""The feed-forward activations. Each can redo its output in the backward pass, so it need not be saved."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.memory import empty


class Activation(NamedTuple):
    formula: Callable[[Tensor], Tensor]
    redo: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """From x and the output's gradient, which it may overwrite: the output, and x's gradient."""
    kernel: Callable[[Tensor], Tensor]
    """The formula, outside autograd."""


def find_activation(name: str, fused: bool) -> Activation:
    return _FUSED_GELU if name == "gelu" and fused else _PLAIN[name]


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


def _fused_gelu(x: Tensor) -> Tensor:
    return _launch_gelu(x.contiguous(), None) if x.is_cpu else F.gelu(x)


def _redo_fused_gelu(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    if not x.is_cpu or grad.dtype != x.dtype or grad.shape != x.shape or not grad.is_contiguous():
        return _redo_gelu(x, grad)
    return _launch_gelu(x.contiguous(), grad), grad


def _launch_gelu(x: Tensor, grad: Tensor | None) -> Tensor:
    out, kernels = empty(x), native.kernels_for(x.device)
    kernels.gelu(x.numel(), native.IS_BFLOAT16[x.dtype], (x, out, grad), torch.get_num_threads())
    return out


_PLAIN = {
    "gelu": Activation(F.gelu, _redo_gelu, F.gelu),
    "relu": Activation(F.relu, _redo_relu, F.relu),
    "swiglu": Activation(_swiglu, _redo_swiglu, _swiglu),
}
_FUSED_GELU = Activation(F.gelu, _redo_fused_gelu, _fused_gelu)
