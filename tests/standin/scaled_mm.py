"""`torch._scaled_mm` with row scales, under the rules of its CUDA version in torch 2.8, the strictest.

They follow cuda/Blas.cpp and cuda/RowwiseScaledMM.cu in PyTorch's aten/src/ATen/native.
"""

import torch

from tests.standin import machine
from tests.standin.graphs import launch
from tests.standin.host_view import on_host
from tests.standin.operators import ATEN, require_one_gpu

_FORMATS = torch.float8_e4m3fn, torch.float8_e5m2


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    require_one_gpu("an FP8 GEMM", a, b, scale_a, scale_b, bias)
    if machine.gpu()[1:3] < (8, 9):
        raise RuntimeError("torch._scaled_mm is only supported on CUDA devices of compute capability >= 8.9")
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({a.shape} and {b.shape})")
    if a.dtype not in _FORMATS or b.dtype != torch.float8_e4m3fn:
        raise RuntimeError(f"row scales need Float8 times e4m3, not {a.dtype} times {b.dtype}")
    if b.shape[0] % 16 or b.shape[1] % 16:
        raise RuntimeError(f"mat2 shape {tuple(b.shape)} must be divisible by 16")
    if not a.is_contiguous() or not b.t().is_contiguous():
        raise RuntimeError("Only multiplication of row-major and column-major matrices is supported")
    for scale, shape in ((scale_a, (len(a), 1)), (scale_b, (1, b.shape[1]))):
        if scale.dtype != torch.float32 or scale.shape != shape or not scale.is_contiguous():
            raise RuntimeError(f"For RowWise scaling, a scale should be float, contiguous and {shape}")
    if out_dtype != torch.bfloat16:
        raise RuntimeError("Only bf16 high precision output types are supported for row-wise scaling.")
    if bias is not None and (bias.dtype != torch.bfloat16 or bias.shape != b.shape[1:]):
        raise RuntimeError(f"Bias must be BFloat16 and of size {b.shape[1]}")
    if any(each is not None and each.data_ptr() % 16 for each in (a, b, scale_a, scale_b, bias)):
        raise RuntimeError("CUDA error: misaligned address")
    out = a.new_empty((len(a), b.shape[1]), dtype=out_dtype)
    launch("aten::_scaled_mm", _multiply, a, b, scale_a, scale_b, bias, out, writes=out)
    return out


def _multiply(a, b, scale_a, scale_b, bias, out):
    result = on_host(a).float() @ on_host(b).float() * on_host(scale_b) * on_host(scale_a)
    on_host(out).copy_(result if bias is None else result + on_host(bias))


def install():
    ATEN.impl("_scaled_mm", _scaled_mm, "CUDA")
