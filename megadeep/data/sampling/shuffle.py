"""A permutation that is computed one element at a time, with no table.

It uses only integer arithmetic, so no library's version can change the order of a run's data.
"""

from typing import Any, TypeVar

from numpy.typing import NDArray

_Counter = TypeVar("_Counter", int, NDArray[Any])

_ROUNDS = 8
_MASK_64 = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
# With fewer bits in a half, a Feistel network reaches some orders far more often than others.
_FEWEST_HALF_BITS = 3


def shuffled(index: int, size: int, key: int) -> int:
    """The element at `index` in the permutation of `range(size)` that `key` selects."""
    if not 0 <= index < size:
        raise IndexError(f"{index} is outside range({size})")
    half_bits = max(_FEWEST_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    # The network permutes a larger range. Following its cycle back into range(size) keeps it a bijection.
    while True:
        index = _feistel(index, half_bits, key)
        if index < size:
            return index


def _feistel(value: int, half_bits: int, key: int) -> int:
    mask = (1 << half_bits) - 1
    left, right = value >> half_bits, value & mask
    for round_number in range(_ROUNDS):
        left, right = right, left ^ (splitmix(key, right * _ROUNDS + round_number) & mask)
    return left << half_bits | right


def splitmix(seed: int, counter: _Counter) -> _Counter:
    """The `counter`-th output of SplitMix64. An array of counters must be uint64."""
    state = (seed + (counter + 1) * _GOLDEN_GAMMA) & _MASK_64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK_64
    return state ^ state >> 31
