"""The three GEMMs of a linear layer by PyTorch, outside autograd. All of them sum in fp32.

A weight is [out, in], stored by rows or by columns, and its gradient is fp32 and stored alike.
"""

import functools
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from megadeep.ops import compat


def empty(like: Tensor, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous and uninitialised, on `like`'s device. By default it has `like`'s shape and dtype."""
    return like.new_empty(shape or like.shape, dtype=dtype)


class Gemms:
    def __init__(self, allocate: Callable[..., Tensor] = empty) -> None:
        self.empty = allocate

    @staticmethod
    def operand(x: Tensor) -> Tensor:
        """What a GEMM reads in place of x. Call it first on a matrix that several GEMMs read."""
        return x.float() if x.dtype == torch.bfloat16 and x.is_cpu and not _cpu_multiplies_bf16() else x

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """x @ weight.T + bias: [tokens, in] to [tokens, out]."""
        return self._multiply(x, weight.t(), bias, x.dtype)

    def input_gradient(self, grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """grad @ weight, in the input's `dtype`."""
        return self._multiply(grad, weight, None, dtype)

    def add_gradients(self, grad: Tensor, x: Tensor, of_weight: Tensor, of_bias: Tensor | None) -> None:
        """Adds one micro-batch to the parameters' fp32 gradients."""
        if of_weight.is_contiguous():
            total, left, right = of_weight, self.operand(grad).t(), self.operand(x)
        else:
            total, left, right = of_weight.t(), self.operand(x).t(), self.operand(grad)
        if left.dtype == torch.float32:
            total.addmm_(left, right)
        elif _adds_into_fp32(left.device):
            torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        else:
            total.add_(torch.mm(left, right))
        if of_bias is not None:
            of_bias.add_(grad.sum(dim=0, dtype=torch.float32))

    def _multiply(self, a: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        left, right = self.operand(a), self.operand(weight)
        out = self.empty(right, (a.shape[0], weight.shape[1]))
        if bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(self.operand(bias), left, right, out=out)
        return out if out.dtype == dtype else self.empty(out, dtype=dtype).copy_(out)


def describe_gemms(device: torch.device, dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "fp32"
    if device.type == "cpu" and not _cpu_multiplies_bf16():
        return "bf16 values multiplied in fp32, as this processor has no bf16 instructions"
    if _adds_into_fp32(device):
        return "bf16, with weight gradients summed straight into fp32"
    return f"bf16; weight gradients take an extra pass, as PyTorch cannot sum them into fp32 on {device.type}"


@functools.cache
def _cpu_multiplies_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Without them, bf16 GEMMs are 5 to 60 times slower than fp32."""
    return compat.cpu_has_bf16(platform.machine() == "x86_64")


@functools.cache
def _adds_into_fp32(device: torch.device) -> bool:
    """Tries whether a GEMM can add into fp32, which depends on the device and on PyTorch's version."""
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    total = torch.full((8, 8), 1e3, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, ones.t(), ones, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 1008).all())
