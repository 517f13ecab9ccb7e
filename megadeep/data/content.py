"""Fingerprints by which a run finds its data again, after it was moved or appended to."""

from dataclasses import dataclass

import xxhash

from megadeep.data.batch import TokenArray
from megadeep.data.indexed.scanning import blocks

_HEAD = 256
_WINDOW = 1024
_LOOSE_END = 16  # Text that is appended replaces the end token, and may merge with the tokens before it.


@dataclass(frozen=True)
class Content:
    """The size and hashes that identify a shard, or one of the text files in it."""

    fingerprint: str
    tokens: int
    head: str = ""
    """A hash of the first tokens, by which a file is looked up."""
    stem: str = ""
    """A hash of three stretches of tokens that do not change when text is appended."""
    tail: str = ""
    """A hash of the last tokens, which does not change when earlier text is edited."""
    slots: int = 0

    @classmethod
    def of(cls, tokens: TokenArray, fingerprint: str, count: int | None = None) -> "Content":
        """Describes `tokens`, or only the first `count` of them."""
        count = len(tokens) if count is None else count
        head, tail = digest(tokens, (0, head_length(count))), digest(tokens, (max(0, count - _HEAD), count))
        return cls(fingerprint, count, head, stem(tokens, 0, count), tail)


def head_length(count: int) -> int:
    return min(_HEAD, _stem_length(count))


def stem(tokens: TokenArray, first: int, count: int) -> str:
    """Hashes the start, the middle and nearly the end of the `count` tokens from `first` on."""
    length = _stem_length(count)
    window = min(_WINDOW, length)
    starts = sorted({first + (length - window) * half // 2 for half in range(3)})
    return digest(tokens, *((start, start + window) for start in starts))


def digest(tokens: TokenArray, *stretches: tuple[int, int]) -> str:
    ids = b"".join(tokens[start:stop].astype("<i8").tobytes() for start, stop in stretches)
    return xxhash.xxh3_64_hexdigest(ids)


def checksum(tokens: TokenArray, count: int | None = None, then: bytes = b"") -> str:
    """XXH3-128 of the tokens as they are stored, or of the first `count` followed by `then`."""
    total = xxhash.xxh3_128()
    for start, stop in blocks(len(tokens) if count is None else count):
        total.update(tokens[start:stop].data)
    total.update(then)
    return total.hexdigest()


def _stem_length(count: int) -> int:
    return max(count - _LOOSE_END, (count + 1) // 2)
