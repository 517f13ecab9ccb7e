"""Attention on rows of tokens: PyTorch's fused kernels, which define it, and ours for a CPU."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.memory import empty


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int


class Pattern(NamedTuple):
    """Which keys each query sees."""

    batch: int
    mask: Tensor | None  # added to the scores: [batch, 1, 1 or queries, keys]
    causal: bool


def attention(q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern, fused: bool = False) -> Tensor:
    """A row of `kv` is a token's keys and then its values. Without `kv`, they follow the queries in `q`."""
    if fused and q.is_cpu:
        return _apply_cpu_attention(q, kv, heads, pattern)
    batch, mask, causal = pattern
    dtype, counts = q.dtype, [heads.queries, heads.keys, heads.keys]
    if q.is_cpu and dtype == torch.bfloat16:  # PyTorch's CPU kernel is several times slower in bf16.
        q, kv, mask = q.float(), None if kv is None else kv.float(), None if mask is None else mask.float()

    def split(rows: Tensor, counts: list[int]) -> list[Tensor]:
        by_head = rows.view(batch, -1, sum(counts), heads.width)
        return [part.transpose(1, 2) for part in by_head.split_with_sizes(counts, dim=2)]

    queries, keys, values = split(q, counts) if kv is None else split(q, counts[:1]) + split(kv, counts[1:])
    grouped = heads.keys != heads.queries
    out = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2).reshape(q.shape[0], -1).to(dtype)


class _CpuAttention(torch.autograd.Function):
    """It reads and writes the packed rows, and saves only them."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern) -> Tensor:
        ctx.call = _shape(q, kv, heads, pattern), pattern.mask
        ctx.save_for_backward(q, kv)
        out = empty(q, (q.shape[0], heads.queries * heads.width))
        _launch(ctx.call, q, kv, out, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, kv = ctx.saved_tensors
        grads = empty(q), None if kv is None else empty(kv)
        _launch(ctx.call, q, kv, grad_out.contiguous(), *grads)
        return *grads, None, None


_apply_cpu_attention = super(torch.autograd.Function, _CpuAttention).apply


def _shape(q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern) -> tuple[int, ...]:
    """The fields of `Attention` in csrc/cpu/branches.h. The kernel trusts them, so they are checked here."""
    batch, mask, causal = pattern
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
    if heads.queries % heads.keys or (causal and queries != keys):
        raise ValueError(f"attention cannot pair {heads}, with {queries} queries and {keys} keys")
    strides = q.shape[1], kv.shape[1], kv_column
    return batch, queries, keys, *heads, *strides, mask_rows, causal, native.IS_BFLOAT16[q.dtype]


def _launch(
    call: Any, q: Tensor, kv: Tensor | None, out: Tensor, grad_q: Tensor | None, grad_kv: Tensor | None
) -> None:
    shape, mask = call
    tensors = (q, q, mask, out, grad_q, grad_q) if kv is None else (q, kv, mask, out, grad_q, grad_kv)
    native.kernels_for(q.device).attention(shape, tensors, torch.get_num_threads())
