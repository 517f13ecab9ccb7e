"""Samples of sentence pairs: one pair to a row, without those that are too long."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from megadeep.data.batch import Row, Tokens
from megadeep.data.corpus import Corpus
from megadeep.data.indexed.scanning import blocks
from megadeep.errors import UserError

_GROUP = 1024  # It divides a scan's blocks.


class FittingPairs:
    """The numbers of the pairs whose sides both fit. It keeps one count per group of pairs, not a list."""

    def __init__(self, lengths: Tokens, seq_len: int) -> None:
        self._lengths, self._seq_len = lengths, seq_len
        counts = [
            np.add.reduceat(self._fit(start, stop), np.arange(0, stop - start, _GROUP), dtype=np.int64)
            for start, stop in blocks(len(lengths))
        ]
        self._before_group = np.concatenate([[0], *counts]).cumsum()

    def __len__(self) -> int:
        return int(self._before_group[-1])

    def __getitem__(self, place: int) -> int:
        group = int(self._before_group.searchsorted(place, side="right")) - 1
        in_group = np.flatnonzero(self._fit(group * _GROUP, (group + 1) * _GROUP))
        return group * _GROUP + int(in_group[place - self._before_group[group]])

    def count_before(self, pair: int) -> int:
        group = pair // _GROUP
        return int(self._before_group[group] + self._fit(group * _GROUP, pair).sum())

    def _fit(self, start: int, stop: int) -> np.ndarray:
        return np.maximum(*self._lengths[start:stop].T) <= self._seq_len


@dataclass(frozen=True)
class PairSpan:
    corpus: Corpus
    fitting: FittingPairs
    places: range
    """In `fitting`."""
    vocab_size: int

    @property
    def rows(self) -> int:
        return len(self.places)

    def __len__(self) -> int:
        return len(self.places)

    def row(self, number: int, key: int) -> Row:
        source, target = self.corpus.read_pair(self.fitting[self.places[number]], self.vocab_size)
        # The end marker, moved to the front, starts the decoder.
        return Row(np.roll(target, 1), target, source)


@dataclass(frozen=True)
class Pairing:
    seq_len: int
    vocab_size: int

    def split(self, corpus: Corpus, held_out_share: float) -> tuple[PairSpan, PairSpan]:
        """What is trained on, and what is held out."""
        assert corpus.pairs is not None
        whole = self.held_out(corpus)
        cut = len(whole)
        if held_out_share:
            # A share of all pairs, so that another seq_len moves none across the cut; but at least one fits.
            trained = math.floor(len(corpus.pairs.lengths) * (1 - Fraction(str(held_out_share))))
            cut = min(whole.fitting.count_before(trained), len(whole) - 1)
        if not cut:
            raise UserError(
                f"{corpus.name} is too short: it has {len(whole):,} pair(s) that fit "
                f"data.seq_len={self.seq_len}, and none after data.valid={held_out_share} is held out"
            )
        return replace(whole, places=whole.places[:cut]), replace(whole, places=whole.places[cut:])

    def held_out(self, corpus: Corpus) -> PairSpan:
        assert corpus.pairs is not None
        lengths = corpus.pairs.lengths
        fitting = FittingPairs(lengths, self.seq_len)
        if not fitting:
            shortest = min(int(lengths[start:stop].max(axis=1).min()) for start, stop in blocks(len(lengths)))
            raise UserError(
                f"every pair in {corpus.name} is too long for data.seq_len={self.seq_len}; "
                f"the shortest needs {shortest:,}, with its end marker"
            )
        if too_long := len(lengths) - len(fitting):
            note = (
                f"{too_long:,} of {len(lengths):,} pairs left out as too long for data.seq_len={self.seq_len}"
            )
            corpus = replace(corpus, notes=[*corpus.notes, note])
        return PairSpan(corpus, fitting, range(len(fitting)), self.vocab_size)
