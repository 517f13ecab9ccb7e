"""The split products as the trainer runs them. `parallel/linear.py` has their formulas.

They add weight gradients straight into the fp32 `grad`, hide transfers behind that product, and save neither
an activation's output nor other ranks' rows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.ops.activations import Activation
from megadeep.ops.linear import LinearRoute
from megadeep.parallel.collectives import TensorGroup


class Layer(NamedTuple):
    """The parameters come in a tuple, so that autograd makes no node for them."""

    weight: Tensor
    bias: Tensor | None
    group: TensorGroup
    route: LinearRoute


class _FromStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Layer) -> Tensor:
        ctx.save_for_backward(x)
        ctx.layer = weight, bias, group, route = layer
        return route.output(group.gather(x), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), (weight, bias, group, route) = ctx.saved_tensors, ctx.layer
        gathering: list[Any] = []
        summing: list[Any] = []
        grad, whole = route.operand(grad), group.gather(x, gathering)
        grad_x = group.reduce(route.input_gradient(grad, weight, x.dtype), summing)
        for work in gathering:
            work.wait()
        route.add_gradients(grad, whole, weight, bias)
        for work in summing:
            work.wait()
        return grad_x, None


class _ToStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Layer, activation: Activation | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = (weight, _, group, route), _ = layer, activation
        return group.reduce(route.output(x if activation is None else activation.kernel(x), weight, None))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), ((weight, _, group, route), activation) = ctx.saved_tensors, ctx.call
        grad = route.operand(group.gather(grad))
        grad_x = route.input_gradient(grad, weight, x.dtype)
        if activation is not None:
            x, grad_x = activation.redo(x, grad_x)
        route.add_gradients(grad, x, weight, None)
        return grad_x, None, None


from_stream = super(torch.autograd.Function, _FromStream).apply
to_stream = super(torch.autograd.Function, _ToStream).apply
