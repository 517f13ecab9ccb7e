"""The split linear layers with gradient accumulation fused into their backward GEMMs.

They add weight gradients straight into the fp32 `main_grad`, hide transfers behind that GEMM, and save
neither an activation's output nor other ranks' rows. `parallel/linear.py` has their formulas.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.ops.activations import Activation
from megadeep.ops.backends import Backend
from megadeep.ops.compat import fast_apply
from megadeep.ops.deferral import for_gradient_of
from megadeep.ops.gemm import Gemms
from megadeep.parallel.collectives import TensorGroup


class LinearOperands(NamedTuple):
    """The parameters come in a tuple, so that autograd makes no node for them."""

    weight: Any  # a parameter with `main_grad`, as is the bias
    bias: Any
    group: TensorGroup
    backend: Backend
    gemms: Gemms
    adds_bias_gradient: bool = True  # else the kernel that reads the output does


class _ColumnParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operands: LinearOperands) -> Tensor:
        ctx.operands = weight, bias, group, backend, gemms, _ = operands
        # A tied head's weight stays fp32, and one rounded copy serves both passes.
        rounded = None if weight.dtype == x.dtype else weight.to(x.dtype)
        ctx.save_for_backward(x, rounded)
        return gemms.output(group.gather(x, backend), weight if rounded is None else rounded, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x, rounded), (weight, bias, group, backend, gemms, adds_bias) = ctx.saved_tensors, ctx.operands
        gathering: list[Any] = []
        reducing: list[Any] = []
        grad, all_rows = gemms.operand(grad), group.gather(x, backend, gathering)
        grad_x = gemms.input_gradient(grad, weight if rounded is None else rounded, x.dtype)
        grad_x = group.reduce(grad_x, backend, reducing)
        for work in gathering:
            work.wait()
        of_bias = bias.main_grad if adds_bias and bias is not None else None
        for_gradient_of(weight, gemms.add_gradients, grad, all_rows, weight.main_grad, of_bias)
        for work in reducing:
            work.wait()
        return grad_x, None


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operands: LinearOperands, activation: Activation | None, bias_in_x: tuple[Any]
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call, (weight, _, group, backend, gemms, _) = (operands, activation, *bias_in_x), operands
        x = x if activation is None else activation.kernel(x)
        return group.reduce(gemms.output(x, weight, None), backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), ((weight, _, group, backend, gemms, _), activation, bias) = ctx.saved_tensors, ctx.call
        grad = gemms.operand(group.gather(grad, backend))
        grad_x = gemms.input_gradient(grad, weight, x.dtype)
        if activation is not None:
            x, grad_x = activation.redo(x, grad_x, None if bias is None else bias.main_grad)
        for_gradient_of(weight, gemms.add_gradients, grad, x, weight.main_grad, None)
        return grad_x, None, None, None


column_parallel = fast_apply(_ColumnParallel)
row_parallel = fast_apply(_RowParallel)
