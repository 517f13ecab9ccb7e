"""Dropout whose mask is a function of (row key, site, column). csrc/dropout.h computes the same bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.rng import subkeys

DRAW_RANGE = 2**24
_COLUMN_STRIDE = 0x9E3779B9 - 2**32


class Dropout(NamedTuple):
    rate: float
    row_keys: Tensor
    """int64, one key for each row: the shape of the input without its last dimension."""
    site: int
    """Tells apart the places that use the same keys, such as the sublayers of a model."""


def apply_dropout(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Zeroes a share `rate` of x and scales up the rest."""
    if dropout is None:
        return x
    check_dropout(x, dropout)
    if dropout.rate == 0:
        return x
    return torch.where(keep_mask(dropout, x.shape[-1]), x * (1 / (1 - dropout.rate)), 0)


def keep_mask(dropout: Dropout, width: int) -> Tensor:
    """True where an element survives. The hash is two rounds of xor-shift-multiply on wrapping int32."""
    keys = dropout.row_keys
    seed = subkeys(keys, torch.full_like(keys, dropout.site)).unsqueeze(-1)
    low, high = seed.to(torch.int32), (seed >> 32).to(torch.int32)
    state = torch.arange(width, dtype=torch.int32, device=keys.device) * _COLUMN_STRIDE + low
    state = ((state ^ _shift_right(state, 16)) * 0x21F0AAAD) ^ high
    state = (state ^ _shift_right(state, 15)) * 0x735A2D97
    return _shift_right(state, 8) >= keep_threshold(dropout.rate)


def keep_threshold(rate: float) -> int:
    return int(rate * DRAW_RANGE)


def check_dropout(x: Tensor, dropout: Dropout) -> None:
    rate, keys, site = dropout
    if not 0 <= rate < 1:
        raise ValueError(f"the dropout rate must be at least 0 and below 1, not {rate}")
    if site < 0:
        raise ValueError(f"the dropout site must not be negative, but is {site}")
    if keys.dtype != torch.int64:
        raise TypeError(f"row_keys must be int64, not {keys.dtype}")
    if keys.shape != x.shape[:-1]:
        raise ValueError(f"row_keys has shape {tuple(keys.shape)}, but x has rows {tuple(x.shape[:-1])}")
    if keys.device != x.device:
        raise ValueError(f"row_keys is on {keys.device}, but x is on {x.device}")


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """A logical shift; int32's own copies the sign bit."""
    return (words >> bits) & ((1 << (32 - bits)) - 1)
