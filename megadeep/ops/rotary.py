"""Rotary positions in plain PyTorch. Channel i of a head is paired with channel i + width / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.config.model import RopeScaling
from megadeep.ops.attention import Heads

# Turns within the original length: below the first a frequency is slowed fully, above the second not at all.
_YARN_TURNS, LLAMA3_TURNS = (1, 32), (1, 4)


class Rotation(NamedTuple):
    cos: Tensor  # [length, 1, head width / 2], fp32
    sin: Tensor

    @classmethod
    def at(cls, places: Tensor, width: int, base: float, scaling: RopeScaling | None = None) -> "Rotation":
        frequencies, scale = rotary_terms(width, base, scaling, places.device)
        angles = places[:, None, None] * frequencies
        return cls(*((each if scale == 1 else each * scale).float() for each in (angles.cos(), angles.sin())))


def rotary_terms(
    width: int, base: float, scaling: RopeScaling | None, device: torch.device | None = None
) -> tuple[Tensor, float]:
    """Each pair's angle for one position, in float64, and the factor on the queries and the keys."""
    frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
    if scaling is None:
        return frequencies, 1.0
    scale = 1 + 0.1 * math.log(scaling.factor) if scaling.type == "yarn" else 1.0
    return frequencies.lerp(frequencies / scaling.factor, _slowed(frequencies, base, scaling)), scale


def _slowed(frequencies: Tensor, base: float, scaling: RopeScaling) -> Tensor:
    """How far each frequency is divided by the factor, from 0 to 1. Those that turn often enough are not."""
    if scaling.type == "linear":
        return torch.ones_like(frequencies)
    assert scaling.original_length is not None
    most_turns, pairs = scaling.original_length / (2 * math.pi), len(frequencies)
    if scaling.type == "llama3":
        few, many = LLAMA3_TURNS
        return ((many - most_turns * frequencies) / (many - few)).clamp(0, 1)
    last, first = (pairs * math.log(most_turns / turns, base) for turns in _YARN_TURNS)
    first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * pairs - 1)
    numbers = torch.arange(pairs, dtype=frequencies.dtype, device=frequencies.device)
    return ((numbers - first) / (last - first or 0.001)).clamp(0, 1)


def rotate(qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
    """Turns the queries and the keys in packed rows."""
    cos, sin = rotation
    by_head = qkv.view(-1, cos.shape[0], heads.queries + 2 * heads.keys, heads.width)
    turning, values = by_head.split_with_sizes([heads.queries + heads.keys, heads.keys], dim=2)
    first, second = turning.chunk(2, dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([torch.cat(turned, dim=-1).to(qkv.dtype), values], dim=2).view(qkv.shape)
