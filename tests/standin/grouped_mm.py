"""`torch._grouped_mm` under the rules of its CUDA version, for the two forms that a mixture needs.

They follow GroupedMMUtils.h, GroupMM.cu and GroupMMCommon.cuh in PyTorch's aten/src/ATen/native.
"""

from itertools import pairwise

import torch

from tests.standin import machine
from tests.standin.graphs import launch
from tests.standin.host_view import on_host
from tests.standin.operators import ATEN, require_one_gpu


def _is_by_rows(matrix):
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    if matrix.data_ptr() % 16:
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    by_columns = row_stride == 1 and column_stride >= max(1, rows)
    if not (by_columns or (column_stride == 1 and row_stride >= max(1, columns))):
        raise RuntimeError(f"Invalid strides/sizes, got {matrix.stride()} and {matrix.shape}")
    if (column_stride if by_columns else row_stride) * matrix.itemsize % 16:
        raise RuntimeError("strides should be multiple of 16 bytes")
    return not by_columns


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    require_one_gpu("a grouped GEMM", a, b, offs)
    if a.dim() != 2 or not a.numel():
        raise NotImplementedError("the stand-in's grouped GEMM needs a left matrix that has elements")
    if bias is not None or out_dtype not in (None, a.dtype) or a.dtype != b.dtype:
        raise RuntimeError("a grouped GEMM has no bias, and its output dtype must match its operands'")
    if offs is None or offs.dtype != torch.int32 or offs.dim() != 1:
        raise RuntimeError("Offsets have to be 1D and int32")
    if a.shape[1] != b.shape[-2] or (b.dim() == 3 and len(b) != len(offs)):
        raise RuntimeError("contraction dimension and matrix batch sizes have to match")
    a_by_rows, b_by_rows = _is_by_rows(a), _is_by_rows(b)
    if is_one_kernel := a.dtype == torch.bfloat16 and machine.gpu().major in (9, 10):
        if len(offs) >= 1024:
            raise RuntimeError("Can't process more than 1024 groups")
    else:
        offs.tolist()  # It loops on the host.
    width, lanes = b.shape[-1], 16 // a.itemsize
    out = a.new_empty(*[len(offs)] * (b.dim() == 2), len(a), width + -width % lanes)[..., :width]
    cuts_within_rows = not a_by_rows if b.dim() == 3 else a_by_rows or not b_by_rows
    launch("aten::_grouped_mm", _multiply, a, b, offs, out, is_one_kernel and cuts_within_rows, writes=out)
    return out


def _multiply(a, b, ends, out, needs_aligned_groups):
    """Rows after the last group are left unwritten. So is an empty group's matrix, as on sm_100."""
    a, b, out = on_host(a).float(), on_host(b).float(), on_host(out).fill_(torch.nan)
    for number, (start, end) in enumerate(pairwise([0, *on_host(ends).tolist()])):
        if end < start or (needs_aligned_groups and start % 8):
            raise RuntimeError("device-side assert: a group's size is no non-negative multiple of 16 bytes")
        if b.dim() == 3:
            out[start:end] = a[start:end] @ b[number]
        elif end > start:
            out[number] = a[:, start:end] @ b[start:end]


def install():
    ATEN.impl("_grouped_mm", _grouped_mm, "CUDA")
