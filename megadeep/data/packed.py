"""Next-token samples: documents joined end to end and cut into sequences of one length."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from megadeep.data.batch import Batch, Tokens, next_token_batch
from megadeep.data.blend import Blend
from megadeep.data.corpus import Corpus
from megadeep.data.order import HeldOutOrder, TrainOrder

_FILLER = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Span:
    """The tokens of a corpus from `start` to `stop`, whose ids must be below `vocab_size`."""

    corpus: Corpus
    start: int
    stop: int
    vocab_size: int

    def __len__(self) -> int:
        return self.stop - self.start

    def window(self, number: int, seq_len: int) -> Tokens:
        """Windows overlap by one token: the last target of one is the first input of the next."""
        start = self.start + number * seq_len
        return self.corpus.read(start, min(start + seq_len + 1, self.stop), self.vocab_size)


class TrainSamples:
    def __init__(self, spans: Sequence[Span], blend: Blend, seq_len: int, seed: int) -> None:
        self.spans = spans
        self.seq_len = seq_len
        self.order = TrainOrder([(len(span) - 1) // seq_len for span in spans], blend, seed)

    def batch(self, numbers: Sequence[int]) -> Batch:
        """The samples with these global numbers, which count from 0 without end."""
        return next_token_batch([self._window(int(number)) for number in numbers], self.seq_len)

    def _window(self, number: int) -> Tokens:
        source, window = self.order.locate(number)
        return self.spans[source].window(window, self.seq_len)


class HeldOutSamples:
    def __init__(
        self, spans: Sequence[Span], shares: Sequence[Fraction], seq_len: int, cap: int | None
    ) -> None:
        self.spans = spans
        self.seq_len = seq_len
        self.order = HeldOutOrder([len(range(1, len(span), seq_len)) for span in spans], shares, cap)

    def __len__(self) -> int:
        return len(self.order)

    def batch(self, numbers: Sequence[int]) -> Batch:
        """The samples with these numbers. One past the end is a filler row with no counted target."""
        return next_token_batch([self._window(int(number)) for number in numbers], self.seq_len)

    def _window(self, number: int) -> Tokens:
        if number >= len(self):
            return _FILLER
        source, window = self.order.locate(number)
        return self.spans[source].window(window, self.seq_len)
