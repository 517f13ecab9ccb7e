"""Attention on rows of tokens by PyTorch, with operands arranged so that it can choose a fused kernel."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megadeep.ops import compat
from megadeep.ops.compat import Offsets

_WIDEST_FLASH_HEAD = 192  # that every GPU with bf16 can train
_HEAD_ALIGNMENT = _MASK_ALIGNMENT = 8


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int


class Pattern(NamedTuple):
    """Which keys each query sees. Each of the last three fields can stand in place of a mask."""

    batch: int
    mask: Tensor | None  # added to the scores: [batch, 1, 1 or queries, keys]
    causal: bool
    offsets: Offsets | None = None  # as `takes_offsets` allows
    spans: Tensor | None = None  # [batch, queries, 2], int32: first key and end, as `takes_spans` allows
    tiles: tuple["Tile", ...] = ()  # for any kernel; they cover all queries, in order


class Tile(NamedTuple):
    """Neighbouring queries, and the keys that they may see. Both are rows of the whole micro-batch."""

    queries: slice
    keys: slice
    pattern: Pattern


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean mask into an additive one.

    Otherwise each layer's attention would convert it, and keep its own copy for backward. On a GPU it would
    do the same to align the rows.
    """
    *rows, keys = visible.shape
    padding = -keys % _MASK_ALIGNMENT if visible.is_cuda else 0
    mask = torch.zeros(*rows, keys + padding, dtype=dtype, device=visible.device)
    return (mask[..., :keys] if padding else mask).masked_fill_(~visible, -torch.inf)


def within_spans(spans: Tensor, keys: slice) -> Tensor:
    """[..., queries, 2] to [..., queries, keys]: whether each of these keys lies in each query's span."""
    places = torch.arange(keys.start, keys.stop, device=spans.device)
    return (spans[..., :1] <= places) & (places < spans[..., 1:])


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
    if pattern.tiles:
        return _by_tiles(q, kv, heads, pattern.tiles)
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


def by_head(q: Tensor, kv: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, the keys and the values, as [tokens, heads, width]."""
    keys, values = kv.unflatten(1, (2, heads.keys, heads.width)).unbind(dim=1)
    return q.unflatten(1, (heads.queries, heads.width)), keys, values


def _by_tiles(q: Tensor, kv: Tensor | None, heads: Heads, tiles: tuple[Tile, ...]) -> Tensor:
    if kv is None:
        q, kv = q.split([heads.queries * heads.width, 2 * heads.keys * heads.width], dim=1)
    queries = q.split([tile.queries.stop - tile.queries.start for tile in tiles])
    operands = zip(queries, _Overlapping.apply(kv, [tile.keys for tile in tiles]), tiles, strict=True)
    return torch.cat([attention(q, kv, heads, tile.pattern) for q, kv, tile in operands])


class _Overlapping(torch.autograd.Function):
    """Slices of rows. Autograd would pad each one's gradient to all rows, in time that is their square."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, parts: list[slice]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.parts = rows.shape, parts
        return tuple(rows[part] for part in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape, dtype=torch.promote_types(grads[0].dtype, torch.float32))
        for part, grad in zip(ctx.parts, grads, strict=True):
            total[part] += grad
        return total.to(grads[0].dtype), None


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, pattern: Pattern) -> Tensor:
    """The same, from operands of [batch, heads, length, width]."""
    assert pattern.spans is None and not pattern.tiles
    mask, causal = pattern.mask, pattern.causal
    if pattern.offsets is not None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (queries, keys, values))
        return compat.variable_length_attention(q, k, v, pattern.offsets, causal)[0].flatten(1)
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
