"""Samples of sentence pairs: one pair to a row, without those that are too long."""

import math
from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction

import numpy as np

from megadeep.data.batch import Row, TokenArray
from megadeep.data.corpus import Corpus
from megadeep.data.indexed.scanning import blocks
from megadeep.errors import UserError

_GROUP = 1024  # It divides a scan's blocks.


class FittingPairs:
    """The numbers of the pairs whose sides both fit. It keeps one count per group of pairs, not a list."""

    def __init__(self, lengths: TokenArray, seq_len: int) -> None:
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


class Pairing:
    length = 1
    overlap = 0

    def __init__(self, corpus: Corpus, seq_len: int, vocab_size: int) -> None:
        assert corpus.pairs is not None
        self._index, self._seq_len, self._vocab_size = corpus.pairs, seq_len, vocab_size
        lengths = corpus.pairs.lengths
        self._fitting = FittingPairs(lengths, seq_len)
        self.slots = len(self._fitting)
        if not self.slots:
            shortest = min(int(lengths[start:stop].max(axis=1).min()) for start, stop in blocks(len(lengths)))
            raise UserError(
                f"every pair in {corpus.name} is too long for data.seq_len={seq_len}; "
                f"the shortest needs {shortest:,}, with its end token"
            )
        too_long = len(lengths) - self.slots
        note = f"{too_long:,} of {len(lengths):,} pairs left out as too long for data.seq_len={seq_len}"
        self.corpus = replace(corpus, notes=[*corpus.notes, note]) if too_long else corpus

    def cut(self, valid_share: float) -> int:
        if not valid_share:
            return self.slots
        # A share of all pairs, so that another seq_len moves none across the cut; but at least one fits.
        trained = math.floor(len(self._index.lengths) * (1 - Fraction(str(valid_share))))
        if cut := min(self._fitting.count_before(trained), self.slots - 1):
            return cut
        raise UserError(
            f"{self.corpus.name} is too short: it has {self.slots:,} pair(s) that fit "
            f"data.seq_len={self._seq_len}, and none after data.valid={valid_share} is set aside"
        )

    def slots_before(self, token: int) -> int:
        pairs = range(len(self._index.lengths))
        return self._fitting.count_before(bisect_left(pairs, token, key=self.corpus.pair_start))

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        first, last = self._fitting[start], self._fitting[stop - 1]
        last_length = int(self._index.lengths[last : last + 1].sum())
        return self.corpus.pair_start(first), self.corpus.pair_start(last) + last_length

    def row(self, start: int, stop: int, key: int) -> Row:
        source, target = self.corpus.read_pair(self._fitting[start], self._vocab_size)
        # The end token, moved to the front, starts the decoder.
        return Row(np.roll(target, 1), target, source)
