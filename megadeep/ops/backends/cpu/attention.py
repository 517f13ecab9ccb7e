"""Our attention kernel. It reads and writes the packed rows, and saves only them."""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.attention import Heads, Pattern
from megadeep.ops.backends.cpu.memory import empty
from megadeep.ops.compat import fast_apply
from megadeep.ops.elementwise.launch import require


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern, kernels: Any
    ) -> Tensor:
        ctx.call = kernels, _shape(q, kv, heads, pattern), pattern.mask, pattern.spans
        ctx.save_for_backward(q, kv)
        out = empty(q, (q.shape[0], heads.queries * heads.width))
        _launch(ctx.call, q, kv, out, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, kv = ctx.saved_tensors
        grads = empty(q), None if kv is None else empty(kv)
        _launch(ctx.call, q, kv, grad_out.contiguous(), *grads)
        return *grads, None, None, None


own_attention = fast_apply(_CpuAttention)


def own_gradients(
    grad: Tensor, q: Tensor, kv: Tensor, heads: Heads, pattern: Pattern, kernels: Any
) -> tuple[Tensor, ...]:
    """Those of the queries, the keys and the values, outside autograd."""
    call = kernels, _shape(q, kv, heads, pattern), pattern.mask, pattern.spans
    of_q, of_kv = empty(q), empty(kv)
    _launch(call, q, kv, grad.contiguous(), of_q, of_kv)
    return of_q, *of_kv.chunk(2, dim=1)


def _shape(q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern) -> tuple[int, ...]:
    """The fields of `Attention` in csrc/cpu/branches.h. The kernel trusts them, so they are checked here."""
    batch, mask, causal, offsets, spans, _ = pattern
    assert offsets is None
    q_width, kv_width = heads.queries * heads.width, 2 * heads.keys * heads.width
    kv, kv_column = (q, q_width) if kv is None else (kv, 0)
    queries, keys, mask_rows = q.shape[0] // batch, kv.shape[0] // batch, 1 if mask is None else mask.shape[2]
    expected: list[tuple[Tensor, tuple[int, ...]]] = [(kv, (batch * keys, kv_column + kv_width))]
    if not kv_column:
        expected.append((q, (batch * queries, q_width)))
    if mask is not None:
        expected.append((mask, (batch, 1, 1 if mask_rows == 1 else queries, keys)))
    for tensor, shape in expected:
        if tensor.shape != shape or tensor.dtype != q.dtype or not tensor.is_contiguous():
            raise ValueError(
                f"attention needs contiguous {q.dtype} {shape}, not {tensor.dtype} {tensor.shape}"
            )
    if spans is not None:
        require(spans, (batch, queries, 2), torch.int32)
    if heads.queries % heads.keys or (causal and queries != keys):
        raise ValueError(f"attention cannot pair {heads}, with {queries} queries and {keys} keys")
    strides = q.shape[1], kv.shape[1], kv_column
    return batch, queries, keys, *heads, *strides, mask_rows, causal, native.IS_BFLOAT16[q.dtype]


def _launch(
    call: Any, q: Tensor, kv: Tensor | None, out: Tensor, grad_q: Tensor | None, grad_kv: Tensor | None
) -> None:
    kernels, shape, *visible = call
    kv, grad_kv = (q, grad_q) if kv is None else (kv, grad_kv)
    kernels.attention(shape, (q, kv, *visible, out, grad_q, grad_kv), torch.get_num_threads())
