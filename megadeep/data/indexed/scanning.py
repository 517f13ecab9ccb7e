"""Looking over arrays too large to copy: all of one in blocks, or a fixed few places in it."""

from collections.abc import Iterator

import xxhash

from megadeep.data.batch import TokenArray

_BLOCK = 2**20
_PROBES = 16
_PROBE_LENGTH = 4096


def blocks(length: int, first: int = 0) -> Iterator[tuple[int, int]]:
    """The start and stop of blocks that cover `range(first, length)`."""
    return ((start, min(start + _BLOCK, length)) for start in range(first, length, _BLOCK))


def probes(length: int) -> Iterator[tuple[int, int]]:
    """The start and stop of a few evenly spaced stretches, the first and the last included."""
    if length <= _PROBES * _PROBE_LENGTH:
        return blocks(length)
    starts = ((length - _PROBE_LENGTH) * probe // (_PROBES - 1) for probe in range(_PROBES))
    return ((start, start + _PROBE_LENGTH) for start in starts)


def probed_fingerprint(tokens: TokenArray, count: int | None = None) -> str:
    """Hashes the length and a few stretches of `tokens`, or of their first `count`, whatever their type."""
    count = len(tokens) if count is None else count
    digest = xxhash.xxh3_128(str(count).encode())
    for start, stop in probes(count):
        digest.update(tokens[start:stop].astype("<i8").tobytes())
    return digest.hexdigest()
