"""Dropout whose mask is a function of (row key, site, column). csrc/dropout.h computes the same bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.rng import subkeys

DRAW_RANGE = 2**24
_COLUMN_STRIDE = 0x9E3779B9 - 2**32


class Dropout(NamedTuple):
    """The dropout that an op applies. Its mask is a function of the keys, so it needs no random generator.

    Attributes:
        rate: The probability that an element is zeroed, from 0 up to but not including 1.
        row_keys: One random int64 for each row, in the shape of the input without its last dimension. The
            same keys give the same mask, so use new ones at each step.
        site: A number from 0 that tells apart the places that use the same keys, such as the sublayers.
    """

    rate: float
    row_keys: Tensor
    site: int


def apply_dropout(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Zeroes a share `dropout.rate` of x, and scales the rest by 1 / (1 - rate). With None, it returns x."""
    if dropout is None:
        return x
    check_dropout(x, dropout)
    if dropout.rate == 0:
        return x
    return torch.where(keep_mask(dropout, x.shape[-1]), x * (1 / (1 - dropout.rate)), 0)


def keep_mask(dropout: Dropout, width: int) -> Tensor:
    """True where an element survives. The hash is two rounds of xor-shift-multiply on wrapping int32."""
    hash_inputs = _opaque_hash_inputs if torch.compiler.is_compiling() else _hash_inputs
    columns, low, high = hash_inputs(dropout.row_keys, dropout.site, width)
    state = columns + low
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


def _hash_inputs(row_keys: Tensor, site: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """A word for each column, and the two halves of each row's seed."""
    columns = torch.arange(width, dtype=torch.int32, device=row_keys.device) * _COLUMN_STRIDE
    seed = subkeys(row_keys.contiguous(), row_keys.new_full((), site)).unsqueeze(-1)
    return columns, seed.to(torch.int32), (seed >> 32).to(torch.int32)


# Inductor would turn these into C++ constants that overflow. That is undefined behaviour, and the loops that
# GCC makes of it corrupt the heap.
_opaque_hash_inputs = torch.library.custom_op("megadeep::dropout_hash_inputs", _hash_inputs, mutates_args=())
_opaque_hash_inputs.register_fake(_hash_inputs)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    """A logical shift; int32's own copies the sign bit."""
    return (words >> bits) & ((1 << (32 - bits)) - 1)
