"""The three products of a linear layer, outside autograd: by PyTorch or, where that is slow, by our kernel.

A weight is [out, in], stored by rows or by columns, and its `grad` is fp32 and stored alike.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

from megadeep.ops import native
from megadeep.ops.memory import empty
from megadeep.ops.products import add_product, describe_products, operand, product

_CPU = torch.device("cpu")
_LONGEST_SIDE = 4096  # 64 columns of a weight must stay in the second-level cache.
_SIZE_MULTIPLE = 16
_PLAIN, _TRANSPOSED_RIGHT, _ADD_TRANSPOSED_LEFT = range(3)  # the forms of `Product` in csrc/cpu/branches.h


class LinearRoute(NamedTuple):
    output: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    """(x, weight, bias) gives x @ weight.T + bias."""
    input_gradient: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    """(grad, weight, x's dtype) gives grad @ weight."""
    add_gradients: Callable[[Tensor, Tensor, Tensor, Tensor | None], None]
    """(grad, x, weight, bias) adds to the `grad` of both parameters."""
    operand: Callable[[Tensor], Tensor]
    """What both gradients read in place of `grad`."""


def find_route(weight: Tensor, fused: bool) -> LinearRoute:
    suits = weight.is_cpu and weight.dtype in native.IS_BFLOAT16
    if not (fused and suits) or any(size % _SIZE_MULTIPLE for size in weight.shape):
        return GENERAL
    if weight.numel() <= _most_own_weights(weight.dtype) and max(weight.shape) <= _LONGEST_SIDE:
        return OWN
    return _WIDE_FP32 if weight.dtype == torch.float32 else GENERAL


def describe_routes(device: torch.device, dtype: torch.dtype, fused: bool) -> str:
    general = describe_products(device, dtype)
    if not fused or device.type != "cpu":
        return general
    most = _most_own_weights(dtype)
    limit = f"{_LONGEST_SIDE:,} wide" if most == _LONGEST_SIDE**2 else f"{most:,} weights"
    return f"own kernel for layers up to {limit}, in multiples of {_SIZE_MULTIPLE}; else PyTorch: {general}"


@functools.cache
def _most_own_weights(dtype: torch.dtype) -> int:
    """Beyond these, PyTorch is the faster one."""
    instructions = native.extension().instruction_sets()[0]
    if dtype == torch.float32:
        return 1 << 16
    # With bf16 instructions we spare PyTorch's passes over the weight gradients, but cannot use Intel's AMX.
    if instructions == "avx512_bf16" and not torch.cpu._is_amx_tile_supported():
        return _LONGEST_SIDE**2
    return 1 << 16 if instructions.startswith("avx512") else 1 << 14


def _wide_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Generation multiplies single rows, for which PyTorch uses only one core."""
    return (_own_output if x.shape[0] == 1 else _output)(x, weight, bias)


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


def _own_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    return _own_product(x, weight, bias, inputs, outputs, weight.is_contiguous())


def _own_input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    return _own_product(grad, weight, None, outputs, inputs, not weight.is_contiguous())


def _own_product(a: Tensor, b: Tensor, bias: Tensor | None, depth: int, columns: int, turn: bool) -> Tensor:
    rows, dtype, form = a.shape[0], b.dtype, _TRANSPOSED_RIGHT if turn else _PLAIN
    a, c = _checked(a, rows, depth, dtype), empty(a, (rows, columns), dtype)
    _launch((form, rows, depth, columns, native.IS_BFLOAT16[dtype]), a, b, bias, c)
    return c


def _own_add_gradients(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    (outputs, inputs), tokens, dtype = weight.shape, x.shape[0], weight.dtype
    grad, x, bf16 = (
        _checked(grad, tokens, outputs, dtype),
        _checked(x, tokens, inputs, dtype),
        native.IS_BFLOAT16[dtype],
    )
    if weight.is_contiguous():
        total = None if bias is None else bias.grad
        _launch((_ADD_TRANSPOSED_LEFT, outputs, tokens, inputs, bf16), grad, x, total, weight.grad)
    else:
        assert bias is None
        _launch((_ADD_TRANSPOSED_LEFT, inputs, tokens, outputs, bf16), x, grad, None, weight.grad)


def _checked(x: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    if x.shape != (rows, columns) or x.dtype != dtype:
        raise ValueError(f"the product needs {dtype} {(rows, columns)}, not {x.dtype} {tuple(x.shape)}")
    return x.contiguous()


def _launch(shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    with _RecordFunctionFast("own product"):  # A profile's label, at a twentieth of the usual cost.
        native.kernels_for(_CPU).product(shape, tensors, torch.get_num_threads())


GENERAL = LinearRoute(_output, _input_gradient, _add_gradients, operand)
OWN = LinearRoute(_own_output, _own_input_gradient, _own_add_gradients, lambda grad: grad)
_WIDE_FP32 = GENERAL._replace(output=_wide_output)
