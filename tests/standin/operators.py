"""Operators that only a CUDA build has."""

import torch

from tests.standin.graphs import launch
from tests.standin.host_view import on_host

ATEN = torch.library.Library("aten", "IMPL")


def require_one_gpu(name, *tensors):
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1 or not all(device.type == "cuda" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")


def _addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out=None):
    """A GEMM whose result is wider than its operands."""
    require_one_gpu("a GEMM", total, a, b, out)
    if a.dtype != b.dtype or out_dtype not in (a.dtype, torch.float32):
        raise RuntimeError(f"cuBLAS cannot multiply {a.dtype} by {b.dtype} into {out_dtype}")
    if out is None:
        out = a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)
    elif out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    launch(
        "aten::mm" if total is None else "aten::addmm", _multiply, total, a, b, beta, alpha, out, writes=out
    )
    return out


def _multiply(total, a, b, beta, alpha, out):
    result = alpha * (on_host(a).float() @ on_host(b).float())
    on_host(out).copy_(result if total is None or not beta else result + beta * on_host(total))


def _mm(a, b, out_dtype, *, out=None):
    return _addmm(None, a, b, out_dtype, out=out)


def install():
    for overload in ("dtype", "dtype_out"):
        ATEN.impl(f"addmm.{overload}", _addmm, "CUDA")
        ATEN.impl(f"mm.{overload}", _mm, "CUDA")
