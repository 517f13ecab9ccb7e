"""Matrix products, by the fastest route that the device has for their dtype. All sums are in fp32."""

import functools
import platform

import torch
from torch import Tensor

from megadeep.ops.memory import empty


def operand(x: Tensor) -> Tensor:
    """What a product reads in place of x. Call it first on a matrix that several products read."""
    return x.float() if x.dtype == torch.bfloat16 and x.is_cpu and not _cpu_multiplies_bf16() else x


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, in b's dtype."""
    left, right = operand(a), operand(b)
    out = empty(right, (a.shape[0], b.shape[1]))
    torch.mm(left, right, out=out) if bias is None else torch.addmm(operand(bias), left, right, out=out)
    return out if out.dtype == b.dtype else empty(out, dtype=b.dtype).copy_(out)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where `total` is fp32."""
    a, b = operand(a), operand(b)
    if a.dtype == torch.float32:
        total.addmm_(a, b)
    elif _adds_into_fp32(a.device):
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total.add_(torch.mm(a, b))


def describe_products(device: torch.device, dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "fp32"
    if device.type == "cpu" and not _cpu_multiplies_bf16():
        return "bf16 values multiplied in fp32, as this processor has no bf16 instructions"
    if _adds_into_fp32(device):
        return "bf16, with weight gradients summed straight into fp32"
    return f"bf16; weight gradients take an extra pass, as PyTorch cannot sum them into fp32 on {device.type}"


@functools.cache
def _cpu_multiplies_bf16() -> bool:
    """Without the instructions, PyTorch's bf16 products are 5 to 60 times slower than its fp32 ones."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    return platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported()


@functools.cache
def _adds_into_fp32(device: torch.device) -> bool:
    """Tried rather than assumed: it depends on the device and on PyTorch's version."""
    ones, total = (
        torch.ones(8, 8, dtype=torch.bfloat16, device=device),
        torch.full((8, 8), 1e3, device=device),
    )
    try:
        torch.addmm(total, ones.t(), ones, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 1008).all())
