"""Randomness as a function of position, so that no generator state exists and no layout can change it."""

from __future__ import annotations

import hashlib
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The data tools use `key` and start faster without torch.
    from torch import Tensor

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def key(*position: int | str) -> int:
    """A 63-bit key for a position such as (seed, "dropout", step)."""
    text = "\0".join(str(part) for part in position)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def subkeys(parent: Tensor | int, counters: Tensor) -> Tensor:
    """The `counters`-th outputs of SplitMix64 seeded with `parent`, as int64. The arguments broadcast."""
    state = (counters + 1) * _GOLDEN_GAMMA + parent
    for shift, multiplier in _SPLITMIX_ROUNDS:
        # The mask turns int64's arithmetic shift into a logical one.
        state = (state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))) * multiplier
    return state


def advanced(parent: Tensor, count: int) -> Tensor:
    """The parent whose i-th subkey is the (i + count)-th of `parent`."""
    return parent + ((count * _GOLDEN_GAMMA + 2**63) % 2**64 - 2**63)


def normal(parent: int, counters: Tensor) -> Tensor:
    """One standard normal value per counter (Box-Muller).

    It is float64 so that the devices' last-bit differences in log and cos vanish in a cast to float32.
    """
    bits = subkeys(parent, counters)
    radius = ((bits & 0xFFFFFFFF).double() + 0.5).mul_(2.0**-32).log_().mul_(-2).sqrt_()
    return radius.mul_((bits >> 32).double().mul_(2 * math.pi * 2.0**-32).cos_())
