"""The split products as the trainer runs them. `parallel/linear.py` has their formulas.

They add weight gradients straight into the fp32 `grad`, hide transfers behind that product, and save neither
an activation's output nor other ranks' rows.
"""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops.activations import Activation
from megadeep.ops.products import add_product, operand, product
from megadeep.parallel.collectives import TensorGroup


class _FromStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: tuple[Tensor, Tensor | None], group: TensorGroup) -> Tensor:
        weight, bias = parameters
        ctx.save_for_backward(x)
        ctx.call = weight, bias, group
        return product(group.gather(x), _in_dtype_of(x, weight).t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), (weight, bias, group) = ctx.saved_tensors, ctx.call
        gathering: list[Any] = []
        summing: list[Any] = []
        grad, whole = operand(grad), group.gather(x, gathering)
        grad_x = group.reduce(product(grad, _in_dtype_of(x, weight)), summing)
        for work in gathering:
            work.wait()
        add_product(weight.grad, grad.t(), whole)
        if bias is not None:
            bias.grad.add_(grad.sum(dim=0, dtype=torch.float32))
        for work in summing:
            work.wait()
        return grad_x, None, None


def _in_dtype_of(x: Tensor, weight: Tensor) -> Tensor:
    """A tied head stays fp32."""
    return weight if weight.dtype == x.dtype else weight.to(x.dtype)


class _ToStream(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, parameters: tuple[Tensor], group: TensorGroup, activation: Activation | None
    ) -> Tensor:
        (weight,) = parameters
        ctx.save_for_backward(x)
        ctx.call = weight, group, activation
        return group.reduce(product(x if activation is None else activation.kernel(x), weight.t()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, group, activation) = ctx.saved_tensors, ctx.call
        grad = operand(group.gather(grad))
        grad_x = product(grad, weight)
        if activation is not None:
            x, grad_x = activation.redo(x, grad_x)
        add_product(weight.grad.t(), x.t(), grad)  # The weight is stored by columns.
        return grad_x, None, None, None


# Parameters come in a tuple, so that autograd makes no node for them.
from_stream = super(torch.autograd.Function, _FromStream).apply
to_stream = super(torch.autograd.Function, _ToStream).apply
