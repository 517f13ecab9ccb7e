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
    corpus: Corpus
    length: int
    vocab_size: int
    """Every id in the text must be below it."""
    masking: Masking | None
    """None: each token's target is the next token."""

    @property
    def slots(self) -> int:
        return len(self.corpus.tokens)

    @property
    def overlap(self) -> int:
        """The last next-token target of one sequence is the first input of the one after."""
        return 0 if self.masking else 1

    def cut(self, valid_share: float) -> int:
        valid = math.ceil(self.slots * Fraction(str(valid_share)))
        if valid:
            # A document's last token is its end token, which alone gives no target.
            valid = min(self.slots, max(valid, 2))
        cut, needed = self.slots - valid, self.length + self.overlap
        if cut < needed:
            after = f", {cut:,} after data.valid={valid_share} is set aside" if valid else ""
            raise UserError(
                f"{self.corpus.name} is too short: it has {self.slots:,} tokens{after}, "
                f"and one sequence of data.seq_len={self.length} needs {needed:,}"
            )
        return cut

    def slots_before(self, token: int) -> int:
        return token

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        return start, stop

    def row(self, start: int, stop: int, key: int) -> Row:
        ids = self.corpus.read(start, stop, self.vocab_size)
        return self.masking.row(ids, key) if self.masking else Row(ids[:-1], ids[1:])
