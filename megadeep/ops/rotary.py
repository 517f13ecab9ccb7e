"""Rotary positions in plain PyTorch. Channel i of a head is paired with channel i + width / 2."""

from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.ops.attention import Heads


class Rotation(NamedTuple):
    cos: Tensor  # [length, 1, head width / 2], fp32
    sin: Tensor

    @classmethod
    def at(cls, places: Tensor, width: int, base: float) -> "Rotation":
        exponents = torch.arange(0, width, 2, dtype=torch.float64, device=places.device)
        angles = places[:, None, None] * base ** (-exponents / width)
        return cls(angles.cos().float(), angles.sin().float())


def rotate(qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
    """Turns the queries and the keys in packed rows."""
    cos, sin = rotation
    by_head = qkv.view(-1, cos.shape[0], heads.queries + 2 * heads.keys, heads.width)
    turning, values = by_head.split_with_sizes([heads.queries + heads.keys, heads.keys], dim=2)
    first, second = turning.chunk(2, dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([torch.cat(turned, dim=-1).to(qkv.dtype), values], dim=2).view(qkv.shape)
