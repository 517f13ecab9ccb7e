"""The three products of a linear layer, outside autograd: by PyTorch or, if it is narrow, by our kernel.

A weight is [out, in], stored by rows or by columns, and its `grad` is fp32 and stored alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

from megadeep.ops import native
from megadeep.ops.memory import empty
from megadeep.ops.products import add_product, product

_MOST_NARROW_WEIGHTS = 1 << 16  # They must stay in the second-level cache.
_NARROW_MULTIPLE = 16
_PLAIN, _TRANSPOSED_RIGHT, _ADD_TRANSPOSED_LEFT = range(3)  # the forms of `Product` in csrc/cpu/branches.h


class LinearRoute(NamedTuple):
    output: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    """(x, weight, bias) gives x @ weight.T + bias."""
    input_gradient: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    """(grad, weight, x's dtype) gives grad @ weight."""
    add_gradients: Callable[[Tensor, Tensor, Tensor, Tensor | None], None]
    """(grad, x, weight, bias) adds to the `grad` of both parameters."""


def find_route(weight: Tensor, fused: bool) -> LinearRoute:
    suits = (
        weight.is_cpu
        and weight.dtype == torch.float32
        and not any(n % _NARROW_MULTIPLE for n in weight.shape)
    )
    if not (fused and suits):
        return GENERAL
    return NARROW if weight.numel() <= _MOST_NARROW_WEIGHTS else _WIDE


def _wide_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Generation multiplies single rows, for which PyTorch uses only one core."""
    return (_narrow_output if x.shape[0] == 1 else _output)(x, weight, bias)


def _output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(x, _as(x.dtype, weight).t(), bias)


def _input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return product(grad, _as(dtype, weight))


def _as(dtype: torch.dtype, weight: Tensor) -> Tensor:
    """A tied head stays fp32."""
    return weight if weight.dtype == dtype else weight.to(dtype)


def _add_gradients(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    assert weight.grad is not None
    if weight.is_contiguous():
        add_product(weight.grad, grad.t(), x)
    else:
        add_product(weight.grad.t(), x.t(), grad)
    if bias is not None and bias.grad is not None:
        bias.grad.add_(grad.sum(dim=0, dtype=torch.float32))


def _narrow_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    return _narrow_product(x, weight, bias, inputs, outputs, weight.is_contiguous())


def _narrow_input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    return _narrow_product(grad, weight, None, outputs, inputs, not weight.is_contiguous())


def _narrow_product(
    a: Tensor, b: Tensor, bias: Tensor | None, depth: int, columns: int, turn: bool
) -> Tensor:
    rows = a.shape[0]
    c = empty(a, (rows, columns))
    _launch(
        (_TRANSPOSED_RIGHT if turn else _PLAIN, rows, depth, columns), _checked(a, rows, depth), b, bias, c
    )
    return c


def _narrow_add_gradients(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    (outputs, inputs), tokens = weight.shape, x.shape[0]
    grad, x = _checked(grad, tokens, outputs), _checked(x, tokens, inputs)
    if weight.is_contiguous():
        total = None if bias is None else bias.grad
        _launch((_ADD_TRANSPOSED_LEFT, outputs, tokens, inputs), grad, x, total, weight.grad)
    else:
        assert bias is None
        _launch((_ADD_TRANSPOSED_LEFT, inputs, tokens, outputs), x, grad, None, weight.grad)


def _checked(x: Tensor, rows: int, columns: int) -> Tensor:
    if x.shape != (rows, columns) or x.dtype != torch.float32:
        raise ValueError(f"the product needs float32 {(rows, columns)}, not {x.dtype} {tuple(x.shape)}")
    return x.contiguous()


def _launch(shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    with _RecordFunctionFast("narrow product"):  # A profile's label, at a twentieth of the usual cost.
        native.kernels_for(_CPU).product(shape, tensors, torch.get_num_threads())


_CPU = torch.device("cpu")
GENERAL = LinearRoute(_output, _input_gradient, _add_gradients)
NARROW = LinearRoute(_narrow_output, _narrow_input_gradient, _narrow_add_gradients)
_WIDE = GENERAL._replace(output=_wide_output)
