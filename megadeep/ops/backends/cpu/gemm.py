"""Our GEMM kernel, for the layers on which PyTorch's is slow."""

import functools
from typing import Any

import torch
from torch import Tensor

from megadeep.ops import compat, native
from megadeep.ops.backends.cpu.memory import empty
from megadeep.ops.elementwise.launch import require
from megadeep.ops.experts.grouped import GroupedGemms, Groups, stored_by_rows
from megadeep.ops.gemm import Gemms

_LONGEST_SIDE = 4096  # 64 columns of a weight must stay in the second-level cache.
_SIZE_MULTIPLE = 16
_PLAIN, _TRANSPOSED_RIGHT, _ADD_TRANSPOSED_LEFT = range(3)  # the forms of `Product` in csrc/cpu/branches.h


def fastest(weight: Tensor, kernels: Any) -> Gemms | None:
    """Returns the fastest GEMMs for this weight, or None if plain PyTorch's should be used."""
    if weight.dtype not in native.IS_BFLOAT16 or any(size % _SIZE_MULTIPLE for size in weight.shape):
        return None
    if weight.numel() <= _most_own_weights(weight.dtype) and max(weight.shape) <= _LONGEST_SIDE:
        return OwnGemms(kernels)
    return _WideGemms(kernels) if weight.dtype == torch.float32 else None


def describe_limits(dtype: torch.dtype) -> str:
    most = _most_own_weights(dtype)
    limit = f"{_LONGEST_SIDE:,} wide" if most == _LONGEST_SIDE**2 else f"{most:,} weights"
    return f"layers up to {limit}, in multiples of {_SIZE_MULTIPLE}"


@functools.cache
def _most_own_weights(dtype: torch.dtype) -> int:
    """The size of the largest weight for our GEMM kernel. Beyond it, PyTorch's is faster."""
    instructions = native.extension().instruction_sets()[0]
    # Nearly all such processors are AMD's, where PyTorch's fp32 GEMM has half of our rate. In bf16 we spare
    # its passes over the weight gradients. We cannot use Intel's AMX.
    if instructions == "avx512_bf16" and not compat.cpu_has_amx():
        return _LONGEST_SIDE**2
    return 1 << 16 if dtype == torch.float32 or instructions.startswith("avx512") else 1 << 14


class OwnGemms(Gemms):
    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels

    @staticmethod
    def operand(x: Tensor) -> Tensor:
        return x

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, inputs = weight.shape
        return self._product(x, weight, bias, inputs, outputs, weight.is_contiguous())

    def input_gradient(self, grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        outputs, inputs = weight.shape
        return self._product(grad, weight, None, outputs, inputs, not weight.is_contiguous())

    def add_gradients(self, grad: Tensor, x: Tensor, of_weight: Tensor, of_bias: Tensor | None) -> None:
        (outputs, inputs), tokens, dtype = of_weight.shape, x.shape[0], x.dtype
        grad, x = _checked(grad, tokens, outputs, dtype), _checked(x, tokens, inputs, dtype)
        if any(total is not None and total.dtype != torch.float32 for total in (of_weight, of_bias)):
            raise ValueError("the GEMM adds to fp32 gradients only")
        bf16 = native.IS_BFLOAT16[dtype]
        if of_weight.is_contiguous():
            self._launch((_ADD_TRANSPOSED_LEFT, outputs, tokens, inputs, bf16), grad, x, of_bias, of_weight)
        else:
            assert of_bias is None
            self._launch((_ADD_TRANSPOSED_LEFT, inputs, tokens, outputs, bf16), x, grad, None, of_weight)

    def _product(
        self, a: Tensor, b: Tensor, bias: Tensor | None, depth: int, width: int, turn: bool
    ) -> Tensor:
        rows, dtype, form = a.shape[0], b.dtype, _TRANSPOSED_RIGHT if turn else _PLAIN
        a, c = _checked(a, rows, depth, dtype), empty(a, (rows, width), dtype)
        self._launch((form, rows, depth, width, native.IS_BFLOAT16[dtype]), a, b, bias, c)
        return c

    def _launch(self, shape: tuple[int, ...], *tensors: Tensor | None) -> None:
        with compat.profile_label("own gemm"):
            self.kernels.product(shape, tensors, torch.get_num_threads())


class OwnGroupedGemms(GroupedGemms):
    """One call, in which the same kernel takes the experts in turn."""

    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels

    def add_gradients(self, grad: Tensor, x: Tensor, of_weight: Tensor, groups: Groups) -> None:
        total, left, right = stored_by_rows(of_weight, grad, x)
        (_, rows, columns), tokens, dtype = total.shape, x.shape[0], x.dtype
        require(total, total.shape, torch.float32)
        left, right = _checked(left, tokens, rows, dtype), _checked(right, tokens, columns, dtype)
        self._launch(
            (_ADD_TRANSPOSED_LEFT, rows, tokens, columns), left, right, total, groups, total.shape[0]
        )

    def _multiply(self, a: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        (count, depth, width), rows = weight.shape, a.shape[0]
        form, stored = (_PLAIN, weight) if weight.is_contiguous() else (_TRANSPOSED_RIGHT, weight.mT)
        require(stored, stored.shape, weight.dtype)
        a, c = _checked(a, rows, depth, weight.dtype), empty(a, (rows, width))
        self._launch((form, rows, depth, width), a, stored, c, groups, count)
        return c

    def _launch(
        self, shape: tuple[int, ...], a: Tensor, b: Tensor, c: Tensor, groups: Groups, count: int
    ) -> None:
        require(groups.ends, (count,), torch.int32)
        numbers = *shape, native.IS_BFLOAT16[a.dtype], count
        with compat.profile_label("own gemm"):
            self.kernels.grouped_product(numbers, (a, b, c, groups.ends), torch.get_num_threads())


class _WideGemms(Gemms):
    """PyTorch's GEMMs, except for the single rows of generation, on which PyTorch uses only one core."""

    def __init__(self, kernels: Any) -> None:
        super().__init__(empty)
        self.own = OwnGemms(kernels)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.own.output(x, weight, bias) if x.shape[0] == 1 else super().output(x, weight, bias)


def _checked(x: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    if x.shape != (rows, columns) or x.dtype != dtype:
        raise ValueError(f"the GEMM needs {dtype} {(rows, columns)}, not {x.dtype} {tuple(x.shape)}")
    return x.contiguous()
