"""Samples of fine-tuning: as many whole examples to a row as fit, in the order of their file."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from megadeep.data.batch import IGNORE, Row
from megadeep.data.corpus import Corpus
from megadeep.errors import UserError

MAX_EXAMPLES = 2**25
"""The most examples in one shard. There is a limit because every rank reads all their lengths."""


class ExamplePacking:
    length = 1
    overlap = 0

    def __init__(self, corpus: Corpus, seq_len: int, vocab_size: int) -> None:
        assert corpus.example_lengths is not None
        if len(corpus.example_lengths) > MAX_EXAMPLES:
            raise UserError(f"{corpus.name} has more than {MAX_EXAMPLES:,} examples; prepare it in shards")
        self._lengths, self._seq_len, self._vocab_size = corpus.example_lengths, seq_len, vocab_size
        lengths = self._lengths[:].astype(np.int64)
        fitting = np.flatnonzero(lengths <= seq_len + 1)  # The last token is only a target.
        if not len(fitting):
            raise UserError(
                f"every example in {corpus.name} is too long for data.seq_len={seq_len}; "
                f"the shortest needs {lengths.min() - 1:,}"
            )
        filled = np.append(0, (lengths[fitting] - 1).cumsum())
        following, firsts = filled.searchsorted(filled + seq_len, side="right") - 1, [0]
        while (first := int(following[firsts[-1]])) < len(fitting):
            firsts.append(first)
        self.slots = len(firsts)
        # Where each row starts, and the last one ends. A row spans the examples that it leaves out.
        self._examples = np.array([0, *fitting[firsts[1:]], len(lengths)])
        self._tokens = np.append(0, lengths.cumsum())[self._examples]
        notes = [f"{len(fitting):,} examples fill {filled[-1] / (self.slots * seq_len):.0%} of the sequences"]
        if too_long := len(lengths) - len(fitting):
            notes.append(
                f"{too_long:,} of {len(lengths):,} examples left out as too long for data.seq_len={seq_len} "
                f"(the longest needs {lengths.max() - 1:,})"
            )
        self.corpus = replace(corpus, notes=[*corpus.notes, *notes])

    def cut(self, valid_share: float) -> int:
        if cut := math.floor(self.slots * (1 - Fraction(str(valid_share)))):
            return cut
        raise UserError(
            f"{self.corpus.name} is too short: its examples fill {self.slots:,} sequence(s), "
            f"and none is left after data.valid={valid_share} is set aside"
        )

    def slots_before(self, token: int) -> int:
        return int(self._tokens[:-1].searchsorted(token))

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        return int(self._tokens[start]), int(self._tokens[stop])

    def row(self, start: int, stop: int, key: int) -> Row:
        stored = self.corpus.tokens[slice(*self.tokens(start, stop))]
        lengths = self._lengths[int(self._examples[start]) : int(self._examples[stop])]
        if stored.max() >= self._vocab_size or ~stored.min() >= self._vocab_size:
            raise UserError(f"{self.corpus.name} is damaged: it holds an id beyond the vocabulary")
        examples = [
            each for each in np.split(stored, lengths.cumsum()[:-1]) if len(each) <= self._seq_len + 1
        ]
        inputs = [np.maximum(each, ~each)[:-1] for each in examples]
        for ids in inputs:
            ids[0] = ~ids[0]  # The model's mark for a first token.
        targets = np.concatenate([each[1:] for each in examples])
        return Row(np.concatenate(inputs), np.where(targets < 0, IGNORE, targets))
