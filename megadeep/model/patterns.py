"""Which keys each query of a self-attention sees, in the form that the pass's kernel is fastest with."""

import torch
from torch import Tensor

from megadeep.config.model import ModelConfig
from megadeep.model.cache import Cache
from megadeep.model.documents import (
    document_bounds,
    document_numbers,
    document_offsets,
    document_slots,
    document_starts,
)
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.ops.attention import Pattern, Tile, additive, takes_offsets, within_spans
from megadeep.ops.compat import Offsets

_FEWEST_TILE_QUERIES, _MOST_TILE_QUERIES = 128, 1024


def uses_offsets(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether documents and windows get variable-length attention. A user's attention needs the mask."""
    is_limited = not config.attend_across_documents or bool(config.window)
    return is_limited and not config.attention_class and takes_offsets(device, dtype, config.head_width)


def uses_tiles(window: int, length: int) -> bool:
    """Whether a window that needs a mask gets tiles of them, and not one for the whole sequence."""
    return length > 2 * max(window, _FEWEST_TILE_QUERIES)


def encoder_pattern(tokens: Tensor, slots: int | None, spec: ModelSpec, dtype: torch.dtype) -> Pattern:
    """`slots` is `document_slots` of the tokens. Without it, the host waits for the device to count them."""
    if spec.config.attend_across_documents:
        return unpadded_pattern(tokens, spec, dtype)
    if offsets := _offsets(tokens, slots, None, spec, dtype):
        return Pattern(len(tokens), None, False, offsets)
    document = document_numbers(tokens, spec)
    visible = document[:, None, :, None] == document[:, None, None, :]
    if spec.vocabulary.pad_id is not None:
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        visible = (visible & seen_by_encoder(tokens, spec)[:, None, None, :]) | itself
    return Pattern(len(tokens), additive(visible, dtype), causal=False)


def unpadded_pattern(tokens: Tensor, spec: ModelSpec, dtype: torch.dtype) -> Pattern:
    """Any query sees all of an encoder's `tokens` in its sequence, but for padding."""
    if spec.vocabulary.pad_id is None:
        return Pattern(len(tokens), None, causal=False)
    return Pattern(len(tokens), additive(seen_by_encoder(tokens, spec)[:, None, None, :], dtype), False)


def seen_by_encoder(tokens: Tensor, spec: ModelSpec) -> Tensor:
    """[batch, length]: false for padding."""
    assert spec.vocabulary.pad_id is not None
    real = tokens != spec.vocabulary.pad_id
    # A row of nothing but padding sees itself: a softmax over no keys is NaN in some kernels.
    return real | ~real.any(dim=1, keepdim=True)


def decoder_pattern(
    tokens: Tensor,
    window: int | None,
    cache: Cache | None,
    slots: int | None,
    spec: ModelSpec,
    runtime: Runtime,
) -> Pattern:
    """For the queries that are not in the cache. In training, padding comes last and needs no hiding."""
    (batch, length), config, dtype = tokens.shape, spec.config, runtime.dtype
    first, padding = (0, None) if cache is None else (cache.length, cache.padding)
    window = window if window and window < length else None
    # A cache holds just the window, and only its first pass has several queries.
    if config.attend_across_documents and padding is None and (first or not window):
        return Pattern(batch, None, causal=not first)
    if not first and padding is None and (offsets := _offsets(tokens, slots, window, spec, dtype)):
        return Pattern(batch, None, True, offsets)
    spans, keys = _causal_spans(tokens, window, padding, spec)[:, first:], slice(0, length)
    if first:
        keys = slice(max(0, first + 1 - (window or length)), length)
    elif runtime.backend.takes_spans and not runtime.compile and not config.attention_class:
        return Pattern(batch, None, False, spans=spans.int())
    elif window and uses_tiles(window, length) and not config.attention_class:
        return Pattern(batch, None, False, tiles=_window_tiles(spans, window, dtype))
    return Pattern(batch, additive(within_spans(spans, keys)[:, None], dtype), causal=False)


def _offsets(
    tokens: Tensor, slots: int | None, window: int | None, spec: ModelSpec, dtype: torch.dtype
) -> Offsets | None:
    batch, length = tokens.shape
    if length == 1 or not uses_offsets(spec.config, tokens.device, dtype):
        return None
    if spec.config.attend_across_documents:
        starts = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=tokens.device)
    elif slots:
        starts = document_offsets(tokens, slots, spec)
    elif slots is None and document_slots([on_host := tokens.cpu()], spec):
        bounds = document_bounds(on_host, spec)
        starts = bounds.int().pin_memory().to(tokens.device, non_blocking=True)
        length = max(2, int(bounds.diff().max()))
    else:
        return None
    return Offsets(starts, starts, length, length, window)


def _causal_spans(tokens: Tensor, window: int | None, padding: Tensor | None, spec: ModelSpec) -> Tensor:
    """[batch, length, 2]: each token's first key, and the end of its keys.

    `padding` is on the left. Such a token attends to itself, because a softmax needs at least one key.
    """
    places = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape)
    firsts = (places + 1 - (window or tokens.shape[1])).clamp(min=0)
    if not spec.config.attend_across_documents:
        firsts = firsts.maximum((places * document_starts(tokens, spec)).cummax(dim=1).values)
    if padding is not None:
        firsts = firsts.maximum(padding.minimum(places))
    return torch.stack([firsts, places + 1], dim=2)


def _window_tiles(spans: Tensor, window: int, dtype: torch.dtype) -> tuple[Tile, ...]:
    """Masks along the diagonal, so that their size and attention's time grow only as the length does."""
    batch, length, _ = spans.shape
    size = min(max(window // 2, _FEWEST_TILE_QUERIES), _MOST_TILE_QUERIES)
    row_starts = torch.arange(0, batch * length, length, device=spans.device)
    spans, tiles = (spans + row_starts[:, None, None]).flatten(0, 1), []
    for start in range(0, len(spans), size):
        stop = min(start + size, len(spans))
        queries, keys = slice(start, stop), slice(max(0, start + 1 - window), stop)
        mask = additive(within_spans(spans[queries], keys)[None, None], dtype)
        tiles.append(Tile(queries, keys, Pattern(1, mask, causal=False)))
    return tuple(tiles)
