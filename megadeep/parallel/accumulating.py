"""The split linear layers with gradient accumulation fused into their backward GEMMs.

They add weight gradients straight into the fp32 `main_grad`, hide transfers behind that GEMM, and save
neither an activation's output nor other ranks' rows. `parallel/linear.py` has their formulas. Of an
input with an `Origin`, they save only its source.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.ops.activations import Activation
from megadeep.ops.backends import Backend
from megadeep.ops.compat import fast_apply
from megadeep.ops.deferral import for_gradient_of
from megadeep.ops.gemm import Gemms
from megadeep.ops.recomputing import origin_of
from megadeep.parallel.collectives import TensorGroup


class LinearOperands(NamedTuple):
    """The parameters come in a tuple, so that autograd makes no node for them."""

    weight: Any  # a parameter with `main_grad`, as is the bias; a frozen one has None there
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
        ctx.recompute, source = origin_of(x)
        ctx.save_for_backward(source if weight.requires_grad else None, rounded)
        return gemms.output(group.gather(x, backend), weight if rounded is None else rounded, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (source, rounded), (weight, bias, group, backend, gemms, adds_bias) = ctx.saved_tensors, ctx.operands
        gathering: list[Any] = []
        reducing: list[Any] = []
        dtype, grad = grad.dtype, gemms.operand(grad)
        all_rows = None if source is None else group.gather(ctx.recompute(source), backend, gathering)
        grad_x = gemms.input_gradient(grad, weight if rounded is None else rounded, dtype)
        grad_x = group.reduce(grad_x, backend, reducing)
        for work in gathering:
            work.wait()
        of_bias = bias.main_grad if adds_bias and bias is not None else None
        if all_rows is not None:
            for_gradient_of(weight, gemms.add_gradients, grad, all_rows, weight.main_grad, of_bias)
        elif of_bias is not None:
            of_bias.add_(grad.sum(dim=0, dtype=torch.float32))
        for work in reducing:
            work.wait()
        return grad_x, None


class _JoinedColumnParallel(torch.autograd.Function):
    """A column-parallel linear layer over a tuple of weights and a tuple of biases.

    They are concatenated for each GEMM, and the copy is not kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, operands: LinearOperands) -> Tensor:
        ctx.operands = weights, biases, group, backend, gemms, _ = operands
        ctx.recompute, source = origin_of(x)
        ctx.save_for_backward(source)
        return gemms.output(
            group.gather(x, backend), torch.cat(weights), torch.cat(biases) if biases else None
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (source,), (weights, biases, group, backend, gemms, _) = ctx.saved_tensors, ctx.operands
        gathering: list[Any] = []
        reducing: list[Any] = []
        dtype, grad, trains = grad.dtype, gemms.operand(grad), any(each.requires_grad for each in weights)
        all_rows = group.gather(ctx.recompute(source), backend, gathering) if trains else None
        grad_x = group.reduce(gemms.input_gradient(grad, torch.cat(weights), dtype), backend, reducing)
        for work in gathering:
            work.wait()
        for number, part in enumerate(grad.split([len(weight) for weight in weights], dim=1)):
            weight, of_bias = weights[number], biases[number].main_grad if biases else None
            if weight.requires_grad:
                for_gradient_of(weight, gemms.add_gradients, part, all_rows, weight.main_grad, of_bias)
            elif of_bias is not None:
                of_bias.add_(part.sum(dim=0, dtype=torch.float32))
        for work in reducing:
            work.wait()
        return grad_x, None


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operands: LinearOperands, activation: Activation | None, bias_in_x: tuple[Any]
    ) -> Tensor:
        ctx.call, (weight, _, group, backend, gemms, _) = (operands, activation, *bias_in_x), operands
        ctx.recompute, source = origin_of(x)
        ctx.save_for_backward(source if activation is not None or weight.requires_grad else None)
        x = x if activation is None else activation.kernel(x)
        return group.reduce(gemms.output(x, weight, None), backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (source,), ((weight, _, group, backend, gemms, _), activation, bias) = ctx.saved_tensors, ctx.call
        x = ctx.recompute(source)
        dtype, grad = grad.dtype, gemms.operand(group.gather(grad, backend))
        grad_x = gemms.input_gradient(grad, weight, dtype)
        if activation is not None:
            x, grad_x = activation.redo(x, grad_x, None if bias is None else bias.main_grad)
        if weight.main_grad is not None:
            for_gradient_of(weight, gemms.add_gradients, grad, x, weight.main_grad, None)
        return grad_x, None, None, None


column_parallel = fast_apply(_ColumnParallel)
joined_column_parallel = fast_apply(_JoinedColumnParallel)
row_parallel = fast_apply(_RowParallel)
