"""Attention on rows of tokens by PyTorch, with operands arranged so that it can choose a fused kernel."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megadeep.ops import compat

_WIDEST_FLASH_HEAD = 192  # that every GPU with bf16 can train
_HEAD_ALIGNMENT = 8


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int


class Pattern(NamedTuple):
    """Which keys each query sees."""

    batch: int
    mask: Tensor | None  # added to the scores: [batch, 1, 1 or queries, keys]
    causal: bool
    offsets: Tensor | None = None  # in place of a mask: each document's first row, as `takes_offsets` allows


def takes_offsets(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """Whether such heads get variable-length attention, which is FlashAttention's."""
    return torch.backends.cuda.flash_sdp_enabled() and _has_flash(device, dtype, head_width)


@functools.cache
def _has_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or head_width % _HEAD_ALIGNMENT or head_width > _WIDEST_FLASH_HEAD:
        return False
    x = torch.empty(1, 1, 2, head_width, dtype=dtype, device=device)
    switches = torch.backends.cuda
    return switches.can_use_flash_attention(switches.SDPAParams(x, x, x, None, 0.0, True, False))


def attention(q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern) -> Tensor:
    """[batch × queries, heads.queries × width], from a row for each token.

    A row of `kv` is a token's keys and then its values. Without `kv`, they follow the queries in `q`.
    """
    batch, mask = pattern.batch, pattern.mask
    dtype, counts = q.dtype, [heads.queries, heads.keys, heads.keys]
    if q.is_cpu and dtype == torch.bfloat16:  # PyTorch's CPU kernel is several times slower in bf16.
        q, kv, mask = q.float(), None if kv is None else kv.float(), None if mask is None else mask.float()
        pattern = pattern._replace(mask=mask)

    def split(rows: Tensor, counts: list[int]) -> list[Tensor]:
        by_head = rows.view(batch, -1, sum(counts), heads.width)
        return [part.transpose(1, 2) for part in by_head.split_with_sizes(counts, dim=2)]

    queries, keys, values = split(q, counts) if kv is None else split(q, counts[:1]) + split(kv, counts[1:])
    return attend(queries, keys, values, heads, pattern).to(dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, pattern: Pattern) -> Tensor:
    """The same, from operands of [batch, heads, length, width]."""
    _, mask, causal, offsets = pattern
    if offsets is not None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (queries, keys, values))
        return compat.variable_length_attention(q, k, v, offsets, queries.shape[2], causal).flatten(1)
    suits_flash = mask is None and queries.itemsize <= 2 and heads.width <= _WIDEST_FLASH_HEAD
    if queries.is_cuda and not (suits_flash and _may_group_queries()):
        out = _beyond_flash(queries, keys, values, heads, pattern)
    else:
        grouped = heads.keys != heads.queries
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=causal, enable_gqa=grouped
        )
    return out.transpose(1, 2).reshape(-1, heads.queries * heads.width)


@compat.constant_to_compiler
def _may_group_queries() -> bool:
    """Whether a fused kernel that takes grouped queries is switched on."""
    return torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.cudnn_sdp_enabled()


def _beyond_flash(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, pattern: Pattern) -> Tensor:
    """What FlashAttention refuses, put so that the memory-efficient kernel takes it.

    That kernel has no grouped queries and needs aligned heads. PyTorch would fall to its unfused formula,
    which keeps every score for the backward pass. Operands and result are [batch, heads, length, width].
    """
    mask, causal = pattern.mask, pattern.causal
    if (copies := heads.queries // heads.keys) > 1:
        keys, values = keys.repeat_interleave(copies, dim=1), values.repeat_interleave(copies, dim=1)
    if padding := -heads.width % _HEAD_ALIGNMENT:
        queries, keys, values = (F.pad(x, (0, padding)) for x in (queries, keys, values))
    operands, scale = (queries, keys, values, mask), heads.width**-0.5
    if mask is not None and keys.shape[2] % 128 == 64:
        # cuDNN's backward pass can give NaN here: https://github.com/pytorch/pytorch/issues/196678
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            out = F.scaled_dot_product_attention(*operands, is_causal=causal, scale=scale)
    else:
        out = F.scaled_dot_product_attention(*operands, is_causal=causal, scale=scale)
    return out[..., : heads.width] if padding else out
