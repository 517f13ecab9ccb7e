"""A permutation that is computed one element at a time, with no table.

It uses only integer arithmetic, so no library's version can change the order of a run's data.
"""

from typing import Any, TypeVar

from numpy.typing import NDArray

Counter = TypeVar("Counter", int, NDArray[Any])
"""A number, or an array of them in uint64."""

_ROUNDS = 8
_MASK_64 = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
# With fewer bits in a half, a Feistel network reaches some orders far more often than others.
_FEWEST_HALF_BITS = 3


def shuffled(index: Counter, size: int, key: int) -> Counter:
    """The element at `index` in the permutation of `range(size)` that `key` selects."""
    half_bits = max(_FEWEST_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    # The network permutes a larger range. Following its cycle back into range(size) keeps it a bijection.
    if isinstance(index, int):
        if not 0 <= index < size:
            raise IndexError(f"{index} is outside range({size})")
        while (index := _feistel(index, half_bits, key)) >= size:
            pass
    else:
        index = _feistel(index, half_bits, key)
        while (outside := index >= size).any():
            index[outside] = _feistel(index[outside], half_bits, key)
    return index


def _feistel(value: Counter, half_bits: int, key: int) -> Counter:
    mask = (1 << half_bits) - 1
    left, right = value >> half_bits, value & mask
    for round_number in range(_ROUNDS):
        left, right = right, left ^ (splitmix(key, right * _ROUNDS + round_number) & mask)
    return left << half_bits | right


def splitmix(seed: int, counter: Counter) -> Counter:
    """The `counter`-th output of SplitMix64."""
    state = (seed + (counter + 1) * _GOLDEN_GAMMA) & _MASK_64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK_64
    return state ^ state >> 31
