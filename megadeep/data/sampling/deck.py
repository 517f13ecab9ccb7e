"""A deck is a stretch of a shard that is cut into samples and shuffled, with a record of what is read.

Positions are counted in slots, which `tasks/span.py` defines. To deal a sample is to give it to training.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from megadeep import rng
from megadeep.data.sampling.shuffle import Counter, shuffled


class Round(NamedTuple):
    """One shuffle of the samples that the round before left unread, each first cut into `split` pieces."""

    key: int
    taken: int = 0
    split: int = 1


@dataclass(frozen=True)
class BaseDeck(ABC):
    """Deals the samples in a window. A subclass puts them in order, and a *place* is an index in that."""

    start: int
    """The slot of the first row. It may lie outside the shard, if files were removed there."""
    rows: int
    row_length: int
    window: tuple[int, int]
    """Only the samples wholly in these slots are dealt."""

    @property
    @abstractmethod
    def length(self) -> int: ...

    @property
    @abstractmethod
    def begun(self) -> bool: ...

    @abstractmethod
    def can_be_cut_to(self, length: int) -> bool: ...

    @abstractmethod
    def reshuffled(self, key: int, length: int) -> Self:
        """Shuffles the unread text again, cut into samples of `length`."""

    @abstractmethod
    def _with_taken(self, taken: int) -> Self: ...

    @property
    @abstractmethod
    def _remaining(self) -> range:
        """The places that have not been passed, inside the window or not."""

    @abstractmethod
    def _offset(self, place: int) -> int:
        """The slots from `start` to the sample in this place."""

    @abstractmethod
    def _remaining_offsets(self) -> NDArray[np.int64]: ...

    @property
    def unread(self) -> int:
        return len(self._places)

    def slot(self, number: int) -> int:
        """Where the unread sample with this number starts."""
        return self.start + self._offset(int(self._places[number]))

    def after(self, count: int) -> Self:
        return self._with_taken(int(self._places[count - 1]) + 1) if count else self

    def within(self, start: int, stop: int, shift: int = 0) -> Self | None:
        """Returns the part of the deck that lies in these slots, moved by `shift`, or None if it is empty."""
        start, stop = max(start, self.window[0]), min(stop, self.window[1])
        if start >= stop:
            return None
        return replace(self, start=self.start + shift, window=(start + shift, stop + shift))

    @cached_property
    def _places(self) -> range | NDArray[np.int64]:
        """The places whose samples are still to be dealt."""
        first, stop = (slot - self.start for slot in self.window)
        if (first, stop) == (0, self.rows * self.row_length):
            return self._remaining
        # Only a folder of text that gained or lost files gets here, and that is small enough for memory.
        offsets = self._remaining_offsets()
        return self._remaining.start + np.flatnonzero((first <= offsets) & (offsets + self.length <= stop))


@dataclass(frozen=True)
class Deck(BaseDeck):
    """Shuffles all of its rows together. What it leaves unread is scattered, so samples can only shrink."""

    rounds: tuple[Round, ...]

    @classmethod
    def new(cls, start: int, rows: int, length: int, key: int) -> "Deck":
        return cls(start, rows, length, (start, start + rows * length), (Round(key),))

    @property
    def length(self) -> int:
        return self.row_length // math.prod(each.split for each in self.rounds)

    @property
    def begun(self) -> bool:
        return any(each.taken for each in self.rounds)

    def can_be_cut_to(self, length: int) -> bool:
        return not self.unread or self.length % length == 0

    def reshuffled(self, key: int, length: int) -> "Deck":
        if not self.unread:
            return self
        added = Round(rng.key(key, *self.rounds[-1]), 0, self.length // length)
        return replace(self, rounds=(*self.rounds, added))

    def _with_taken(self, taken: int) -> "Deck":
        return replace(self, rounds=(*self.rounds[:-1], self.rounds[-1]._replace(taken=taken)))

    @property
    def _remaining(self) -> range:
        return range(self.rounds[-1].taken, _sizes(self.rows, self.rounds)[-1])

    def _offset(self, place: int) -> int:
        return _offset(place, self.rows, self.row_length, self.rounds)

    def _remaining_offsets(self) -> NDArray[np.int64]:
        return _unread_offsets(self.rows, self.row_length, self.rounds)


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
