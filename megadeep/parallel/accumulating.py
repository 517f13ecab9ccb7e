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


class _ColumnParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operands: LinearOperands) -> Tensor:
        ctx.save_for_backward(x)
        ctx.operands = weight, bias, group, backend, gemms = operands
        return gemms.output(group.gather(x, backend), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), (weight, bias, group, backend, gemms) = ctx.saved_tensors, ctx.operands
        gathering: list[Any] = []
        reducing: list[Any] = []
        grad, all_rows = gemms.operand(grad), group.gather(x, backend, gathering)
        grad_x = group.reduce(gemms.input_gradient(grad, weight, x.dtype), backend, reducing)
        for work in gathering:
            work.wait()
        of_bias = None if bias is None else bias.main_grad
        for_gradient_of(weight, gemms.add_gradients, grad, all_rows, weight.main_grad, of_bias)
        for work in reducing:
            work.wait()
        return grad_x, None


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operands: LinearOperands, activation: Activation | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = (weight, _, group, backend, gemms), _ = operands, activation
        x = x if activation is None else activation.kernel(x)
        return group.reduce(gemms.output(x, weight, None), backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), ((weight, _, group, backend, gemms), activation) = ctx.saved_tensors, ctx.call
        grad = gemms.operand(group.gather(grad, backend))
        grad_x = gemms.input_gradient(grad, weight, x.dtype)
        if activation is not None:
            x, grad_x = activation.redo(x, grad_x)
        for_gradient_of(weight, gemms.add_gradients, grad, x, weight.main_grad, None)
        return grad_x, None, None


column_parallel = fast_apply(_ColumnParallel)
row_parallel = fast_apply(_RowParallel)
