"""The interface of a task, which makes samples from a corpus, and the spans of a corpus that a run reads.

A slot is the unit in which a task counts its corpus: a token of text, a sentence pair that fits, a packed
row of fine-tuning examples, an item of a dataset object, or a sequence of `builtin:hops`. The order of
samples is computed in slots.
"""

from dataclasses import dataclass
from typing import Protocol

from megadeep.data.batch import Row
from megadeep.data.corpus import Corpus


class Task(Protocol):
    """Makes the samples of one corpus."""

    @property
    def corpus(self) -> Corpus: ...

    @property
    def slots(self) -> int: ...

    @property
    def length(self) -> int:
        """The slots from one sample's start to the next one's."""

    @property
    def overlap(self) -> int:
        """The slots that a sample reads beyond its length."""

    def cut(self, valid_share: float) -> int:
        """The first slot of the validation data. Refuses a corpus that has no training sample before it."""

    def slots_before(self, token: int) -> int: ...

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        """Where these slots start and stop among the corpus's tokens."""

    def row(self, start: int, stop: int, key: int) -> Row:
        """The sample in these slots. `key` decides whatever is random in it."""


@dataclass(frozen=True)
class Span:
    """The slots of a corpus that are trained on, or those that are for validation."""

    task: Task
    start: int
    stop: int

    @property
    def corpus(self) -> Corpus:
        return self.task.corpus

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> int:
        """The samples in it, of which the last may be shorter."""
        return len(range(self.task.overlap, len(self), self.task.length))

    def row(self, slot: int, key: int) -> Row:
        """The sample that starts `slot` slots into the span."""
        start = self.start + slot
        return self.task.row(start, min(start + self.task.length + self.task.overlap, self.stop), key)
