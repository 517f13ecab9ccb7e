"""A deck whose unread text stays in long stretches, so that samples of any length can be cut from it.

The deck's text is divided into lanes, and each lane is read from one of its ends. A pass takes the next
sample from every lane, in a shuffled order of the lanes.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megadeep import rng
from megadeep.data.sampling.deck import BaseDeck
from megadeep.data.sampling.shuffle import Counter, shuffled, splitmix

# Stored runs depend on this, and on the rest of `lane_length` and `LaneDeck.new`.
_MOST_ROWS_IN_A_LANE = 32


def lane_length(slots: int, longest: int) -> int:
    """The least length of a lane in a pool of so many slots, for samples of up to `longest` slots.

    More lanes shuffle better, and longer lanes skip less. A small pool splits the difference.
    """
    return longest * max(1, min(_MOST_ROWS_IN_A_LANE, math.isqrt(slots // longest)))


@dataclass(frozen=True)
class LaneDeck(BaseDeck):
    lanes: int
    """They share the rows evenly. If some are left over, the first lanes have one more."""
    direction_key: int
    """Decides from which end each lane is read."""
    sample_length: int
    front: int
    """The slots of each lane that lie behind the first pass."""
    pass_keys: tuple[int, int]
    """The key of the first pass's shuffle, and that of all later ones."""
    taken: int

    @classmethod
    def new(cls, start: int, rows: int, length: int, key: int, lane_length: int) -> "LaneDeck":
        most = max(1, rows * length // lane_length)
        # Another number of lanes makes each seed and epoch begin at other places in the text.
        lanes = most - rng.key(key, "lanes") % (most // 4 + 1)
        window, keys = (start, start + rows * length), (key, key)
        return cls(start, rows, length, window, lanes, rng.key(key, "directions"), length, 0, keys, 0)

    @property
    def length(self) -> int:
        return self.sample_length

    @property
    def begun(self) -> bool:
        return bool(self.front or self.taken)

    def can_be_cut_to(self, length: int) -> bool:
        return True

    def reshuffled(self, key: int, length: int) -> "LaneDeck":
        """A pass that has begun is finished in its old order, or given up if the length changes."""
        number, taken = self._pass_of(self.taken)
        key, front = rng.key(key, *self.pass_keys, self.taken), self.front + number * self.length
        if taken and length == self.length:
            return replace(self, front=front, pass_keys=(self._key(number), key), taken=taken)
        front += self.length if taken else 0
        return replace(self, sample_length=length, front=front, pass_keys=(key, key), taken=0)

    def _with_taken(self, taken: int) -> "LaneDeck":
        return replace(self, taken=taken)

    @property
    def _remaining(self) -> range:
        in_all, in_longer = self._passes
        return range(self.taken, in_all * self.lanes + (in_longer - in_all) * (self.rows % self.lanes))

    def _offset(self, place: int) -> int:
        return self._offset_in_pass(*self._pass_of(place))

    def _remaining_offsets(self) -> NDArray[np.int64]:
        offsets = [
            self._offset_in_pass(number, np.arange(self._lanes_in(number), dtype=np.uint64)).astype(np.int64)
            for number in range(self._passes[1])
        ]
        return np.concatenate([np.zeros(0, np.int64), *offsets])[self.taken :]

    @property
    def _passes(self) -> tuple[int, int]:
        """How many passes all lanes have room for, and how many the longer ones have."""
        shorter, longer = (
            max(0, rows * self.row_length - self.front) // self.length
            for rows in (self.rows // self.lanes, -(-self.rows // self.lanes))
        )
        return shorter, longer

    def _lanes_in(self, number: int) -> int:
        return self.lanes if number < self._passes[0] else self.rows % self.lanes

    def _pass_of(self, place: int) -> tuple[int, int]:
        """The number of the pass that this place lies in, and the place within it."""
        in_all = self._passes[0]
        if place <= in_all * self.lanes:
            return divmod(place, self.lanes)
        number, place = divmod(place - in_all * self.lanes, self.rows % self.lanes)
        return in_all + number, place

    def _key(self, number: int) -> int:
        return splitmix(self.pass_keys[1], number) if number else self.pass_keys[0]

    def _offset_in_pass(self, number: int, place: Counter) -> Counter:
        lane = shuffled(place, self._lanes_in(number), self._key(number))
        behind = self.front + number * self.length
        forwards = self._lane_start(lane) + behind
        backwards = self._lane_start(lane + 1) - behind - self.length
        turned = splitmix(self.direction_key, lane) & 1
        return forwards * (1 - turned) + backwards * turned

    def _lane_start(self, lane: Counter) -> Counter:
        rows, longer = divmod(self.rows, self.lanes)
        extra = min(lane, longer) if isinstance(lane, int) else np.minimum(lane, longer)
        return (lane * rows + extra) * self.row_length
