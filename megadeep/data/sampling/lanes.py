"""A deck that keeps unread text in long stretches, so that samples of any length can be cut from it.

The deck's text is divided into lanes, and each lane is read from one of its ends. A pass takes the next
`stride` slots from every lane, in a shuffled order of the lanes, and the passes laid end to end are the tape.
The band is the stretch of the tape that the run will read before its data settings change. It is shuffled as
a plain deck, and the tape behind it stays whole.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from megadeep import rng
from megadeep.data.sampling.deck import BaseDeck, Deck
from megadeep.data.sampling.shuffle import Counter, shuffled, splitmix

# Stored runs depend on this, and on the rest of `lane_length` and `LaneDeck.new`.
_MOST_ROWS_IN_A_LANE = 32


def lane_length(slots: int, longest: int) -> int:
    """The least length of a lane in a pool of so many slots, for samples of up to `longest` slots.

    More lanes sample the text more evenly, and longer lanes skip less. A small pool splits the difference.
    """
    return longest * max(1, min(_MOST_ROWS_IN_A_LANE, math.isqrt(slots // longest)))


@dataclass(frozen=True)
class LaneDeck(BaseDeck):
    lanes: int
    """They share the rows evenly. If some are left over, the first lanes have one more."""
    key: int
    """Decides from which end each lane is read, and the order of the lanes in each pass."""
    front: int
    """The slots of each lane that lie before the tape."""
    stride: int
    band: Deck
    """In slots of the tape. A run that outlasts it, as after a rollback, reads on along the tape."""

    @classmethod
    def new(cls, start: int, rows: int, length: int, key: int, lane_length: int) -> "LaneDeck":
        most = max(1, rows * length // lane_length)
        # Another number of lanes makes each seed and epoch begin at other places in the text.
        lanes = most - rng.key(key, "lanes") % (most // 4 + 1)
        window, band = (start, start + rows * length), Deck.new(0, 0, length, key)
        return cls(start, rows, length, window, lanes, rng.key(key, "passes"), 0, length, band)

    @property
    def length(self) -> int:
        return self.band.length

    @property
    def begun(self) -> bool:
        return bool(self.front or self.band.start or self.band.begun)

    def laid_out(self, count: int) -> "LaneDeck":
        """Makes its next `count` samples a band, unless it is in the middle of one."""
        if self.band.begun and self.band.unread:
            return self
        bare = self._from(self._first_whole, self.length, self.band.rounds[-1].key)
        rows = int(bare._places[count - 1]) + 1 if count else 0
        key = rng.key(bare.band.rounds[-1].key, self.front, bare.band.start)
        return replace(self, band=Deck.new(bare.band.start, rows, self.length, key))

    def can_be_cut_to(self, length: int) -> bool:
        is_all_band = self.band.begun and self.band.unread == len(self._remaining)
        return not is_all_band or self.band.can_be_cut_to(length)

    def reshuffled(self, key: int, length: int) -> "LaneDeck":
        """A length that does not divide the present one gives up the rest of the band's passes."""
        key = rng.key(key, *self.band.rounds[-1])
        if self.length % length:
            passes = self._pass_of((self._first_whole - 1) // self.stride)[0] + 1 if self._first_whole else 0
            return replace(self._from(0, length, key), front=self.front + passes * self.stride, stride=length)
        if self.band.begun and self.band.unread:
            return replace(self, band=self.band.reshuffled(key, length))
        return self._from(self._first_whole, length, key)

    def _from(self, slot: int, length: int, key: int) -> "LaneDeck":
        """Without a band, at this slot of the tape."""
        return replace(self, band=Deck.new(slot, 0, length, key))

    @property
    def _first_whole(self) -> int:
        """The slot of the tape from which on nothing is read."""
        return self.band.window[1] if self.band.begun else self.band.start

    def _with_taken(self, taken: int) -> "LaneDeck":
        if (beyond := taken - self.band.unread) < 0:
            return replace(self, band=self.band.after(taken))
        return self._from(self.band.window[1] + beyond * self.length, self.length, self.band.rounds[-1].key)

    @property
    def _remaining(self) -> range:
        in_all, in_longer = self._passes
        tape = (in_all * self.lanes + (in_longer - in_all) * (self.rows % self.lanes)) * self.stride
        return range(self.band.unread + (tape - self.band.window[1]) // self.length)

    def _offset(self, place: int) -> int:
        beyond = place - self.band.unread
        slot = self.band.slot(place) if beyond < 0 else self.band.window[1] + beyond * self.length
        number, place = self._pass_of(slot // self.stride)
        return self._offset_in_pass(number, place) + slot % self.stride

    def _remaining_offsets(self) -> NDArray[np.int64]:
        passes = [
            self._offset_in_pass(number, np.arange(self._lanes_in(number), dtype=np.uint64)).astype(np.int64)
            for number in range(self._passes[1])
        ]
        beyond = self.band.window[1] + self.length * np.arange(len(self._remaining) - self.band.unread)
        slots = np.concatenate([self.band.start + self.band._remaining_offsets(), beyond])
        return np.concatenate([np.zeros(0, np.int64), *passes])[slots // self.stride] + slots % self.stride

    @cached_property
    def _passes(self) -> tuple[int, int]:
        """How many passes all lanes have room for, and how many the longer ones have."""
        shorter, longer = (
            max(0, rows * self.row_length - self.front) // self.stride
            for rows in (self.rows // self.lanes, -(-self.rows // self.lanes))
        )
        return shorter, longer

    def _lanes_in(self, number: int) -> int:
        return self.lanes if number < self._passes[0] else self.rows % self.lanes

    def _pass_of(self, strides: int) -> tuple[int, int]:
        """The number of the pass that lies so far along the tape, and the place within it."""
        in_all = self._passes[0]
        if strides < in_all * self.lanes:
            return divmod(strides, self.lanes)
        number, place = divmod(strides - in_all * self.lanes, self.rows % self.lanes)
        return in_all + number, place

    def _offset_in_pass(self, number: int, place: Counter) -> Counter:
        behind = self.front + number * self.stride
        lane = shuffled(place, self._lanes_in(number), splitmix(~self.key, behind))
        forwards = self._lane_start(lane) + behind
        backwards = self._lane_start(lane + 1) - behind - self.stride
        turned = splitmix(self.key, lane) & 1
        return forwards * (1 - turned) + backwards * turned

    def _lane_start(self, lane: Counter) -> Counter:
        rows, longer = divmod(self.rows, self.lanes)
        extra = min(lane, longer) if isinstance(lane, int) else np.minimum(lane, longer)
        return (lane * rows + extra) * self.row_length
