"""Samples of a user's dataset object: one item to a row."""

import math
from dataclasses import dataclass
from fractions import Fraction

from megadeep.data.batch import Row
from megadeep.data.corpus import Corpus
from megadeep.data.tasks.masking import Masking
from megadeep.errors import UserError


@dataclass(frozen=True)
class Items:
    corpus: Corpus
    vocab_size: int
    masking: Masking | None
    length = 1
    overlap = 0

    @property
    def slots(self) -> int:
        return self.slots_before(len(self.corpus.tokens))

    def cut(self, valid_share: float) -> int:
        if cut := math.floor(self.slots * (1 - Fraction(str(valid_share)))):
            return cut
        raise UserError(
            f"{self.corpus.name} is too short: none of its {self.slots:,} item(s) is left "
            f"after data.valid={valid_share} is set aside"
        )

    def slots_before(self, token: int) -> int:
        return token // self.corpus.item_length

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        return start * self.corpus.item_length, stop * self.corpus.item_length

    def row(self, start: int, stop: int, key: int) -> Row:
        ids = self.corpus.read(*self.tokens(start, stop), self.vocab_size)
        return self.masking.row(ids[:-1], key) if self.masking else Row(ids[:-1], ids[1:])
