"""What the model is fed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
"""A target that the loss does not count."""

Tokens = NDArray[np.integer]
NO_TOKENS = np.zeros(0, np.int64)


class TokenArray(Protocol):
    """Integers that are read a slice at a time: from memory, a file or a dataset object."""

    @property
    def dtype(self) -> np.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Tokens: ...


class Row(NamedTuple):
    """One sample, before padding. An empty row fills up a batch and adds nothing to the loss."""

    inputs: Tokens = NO_TOKENS
    targets: Tokens = NO_TOKENS
    source: Tokens = NO_TOKENS


class Batch(NamedTuple):
    inputs: NDArray[np.int64]
    """In a row of fine-tuning examples, the first id of each example is stored as ~id to mark its start."""
    targets: NDArray[np.int64]
    source: NDArray[np.int64] | None = None
    """The encoder's input in an encoder-decoder."""


@dataclass(frozen=True)
class Padding:
    """Fills rows up to one length, at their ends."""

    seq_len: int
    pad_id: int
    has_source: bool

    def batch(self, rows: Sequence[Row]) -> Batch:
        return Batch(
            self._padded([row.inputs for row in rows], self.pad_id),
            self._padded([row.targets for row in rows], IGNORE),
            self._padded([row.source for row in rows], self.pad_id) if self.has_source else None,
        )

    def _padded(self, rows: Sequence[Tokens], filler: int) -> NDArray[np.int64]:
        padded = np.full((len(rows), self.seq_len), filler, np.int64)
        for number, ids in enumerate(rows):
            padded[number, : len(ids)] = ids
        return padded
