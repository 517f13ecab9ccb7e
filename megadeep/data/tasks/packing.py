"""Samples of text: documents joined end to end and cut into sequences of one length."""

import math
from dataclasses import dataclass
from fractions import Fraction

from megadeep.data.batch import Row
from megadeep.data.corpus import Corpus
from megadeep.data.tasks.masking import Masking
from megadeep.errors import UserError


@dataclass(frozen=True)
class Packing:
    seq_len: int
    vocab_size: int
    """Every id in the text must be below it."""
    masking: Masking | None
    """None: each token's target is the next token."""

    @property
    def overlap(self) -> int:
        """The last next-token target of one sequence is the first input of the one after."""
        return 0 if self.masking else 1

    def split(self, corpus: Corpus, held_out_share: float) -> tuple["TextSpan", "TextSpan"]:
        """What is trained on, and what is held out."""
        total = len(corpus.tokens)
        held_out = math.ceil(total * Fraction(str(held_out_share)))
        if held_out:
            # A document's last token is its end marker, which alone gives no target.
            held_out = min(total, max(held_out, 2))
        cut, needed = total - held_out, self.seq_len + self.overlap
        if cut < needed:
            after = f", {cut:,} after data.valid={held_out_share} is held out" if held_out else ""
            raise UserError(
                f"{corpus.name} is too short: it has {total:,} tokens{after}, "
                f"and one sequence of data.seq_len={self.seq_len} needs {needed:,}"
            )
        whole_sequences = (cut - self.overlap) // self.seq_len
        return TextSpan(corpus, 0, cut, whole_sequences, self), self._held_out_from(cut, corpus)

    def held_out(self, corpus: Corpus) -> "TextSpan":
        if len(corpus.tokens) <= self.overlap:
            raise UserError(f"{corpus.name} is too short: it has one token, so nothing to predict")
        return self._held_out_from(0, corpus)

    def _held_out_from(self, start: int, corpus: Corpus) -> "TextSpan":
        stop = len(corpus.tokens)
        return TextSpan(corpus, start, stop, len(range(start + self.overlap, stop, self.seq_len)), self)


@dataclass(frozen=True)
class TextSpan:
    corpus: Corpus
    start: int
    stop: int
    rows: int
    packing: Packing

    def __len__(self) -> int:
        return self.stop - self.start

    def row(self, number: int, key: int) -> Row:
        packing = self.packing
        start = self.start + number * packing.seq_len
        stop = min(start + packing.seq_len + packing.overlap, self.stop)
        ids = self.corpus.read(start, stop, packing.vocab_size)
        return packing.masking.row(ids, key) if packing.masking else Row(ids[:-1], ids[1:])
