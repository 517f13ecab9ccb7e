"""A deck is a stretch of a shard that is cut into samples and shuffled, with a record of what is read.

Positions are counted in slots, which `tasks/span.py` defines. To deal a sample is to give it to training.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megadeep.data.sampling.shuffle import Counter, shuffled


class Round(NamedTuple):
    """One shuffle of the samples that the round before left unread, each first cut into `split` pieces."""

    key: int
    taken: int = 0
    split: int = 1


@dataclass(frozen=True)
class Deck:
    start: int
    """The slot of the first row. It may lie outside the shard, if files were removed there."""
    rows: int
    row_length: int
    rounds: tuple[Round, ...]
    window: tuple[int, int]
    """Only the samples wholly in these slots are dealt."""

    @classmethod
    def new(cls, start: int, rows: int, length: int, key: int) -> "Deck":
        return cls(start, rows, length, (Round(key),), (start, start + rows * length))

    @property
    def length(self) -> int:
        return self.row_length // math.prod(each.split for each in self.rounds)

    @property
    def begun(self) -> bool:
        return any(each.taken for each in self.rounds)

    @property
    def unread(self) -> int:
        return len(self._places)

    def slot(self, number: int) -> int:
        """Where the unread sample with this number starts."""
        return self.start + _offset(int(self._places[number]), self.rows, self.row_length, self.rounds)

    def after(self, count: int) -> "Deck":
        if not count:
            return self
        last = self.rounds[-1]._replace(taken=int(self._places[count - 1]) + 1)
        return replace(self, rounds=(*self.rounds[:-1], last))

    def reshuffled(self, key: int, length: int) -> "Deck":
        """Shuffles the unread samples again, cut to `length`, which must divide their present length."""
        return replace(self, rounds=(*self.rounds, Round(key, 0, self.length // length)))

    def within(self, start: int, stop: int, shift: int = 0) -> "Deck | None":
        """Returns the part of the deck that lies in these slots, moved by `shift`, or None if it is empty."""
        start, stop = max(start, self.window[0]), min(stop, self.window[1])
        if start >= stop:
            return None
        return replace(self, start=self.start + shift, window=(start + shift, stop + shift))

    @cached_property
    def _places(self) -> range | NDArray[np.int64]:
        """The places in the last round's shuffle whose samples are still to be dealt."""
        taken = self.rounds[-1].taken
        first, stop = (slot - self.start for slot in self.window)
        if (first, stop) == (0, self.rows * self.row_length):
            return range(taken, _sizes(self.rows, self.rounds)[-1])
        # Only a folder of text that gained or lost files gets here, and that is small enough for memory.
        offsets = _unread_offsets(self.rows, self.row_length, self.rounds)
        return taken + np.flatnonzero((first <= offsets) & (offsets + self.length <= stop))


def _sizes(rows: int, rounds: tuple[Round, ...]) -> list[int]:
    sizes = []
    for each in rounds:
        sizes.append(rows * each.split)
        rows = sizes[-1] - each.taken
    return sizes


def _offset(place: Counter, rows: int, row_length: int, rounds: tuple[Round, ...]) -> Counter:
    length = row_length // math.prod(each.split for each in rounds)
    offset = place * 0
    for number, size in reversed(list(enumerate(_sizes(rows, rounds)))):
        key, _, split = rounds[number]
        sample = shuffled(place, size, key)
        offset = offset + sample % split * length
        length *= split
        place = sample // split + (rounds[number - 1].taken if number else 0)
    return offset + place * row_length


@lru_cache(1)
def _unread_offsets(rows: int, row_length: int, rounds: tuple[Round, ...]) -> NDArray[np.int64]:
    places = np.arange(rounds[-1].taken, _sizes(rows, rounds)[-1], dtype=np.uint64)
    return _offset(places, rows, row_length, rounds).astype(np.int64)
