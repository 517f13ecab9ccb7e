"""From sample numbers to batches, whatever a sample holds."""

from collections.abc import Sequence
from fractions import Fraction

from megadeep import rng
from megadeep.data.batch import Batch, Padding, Row
from megadeep.data.sampling.blend import Blend
from megadeep.data.sampling.order import TrainOrder, ValidationOrder
from megadeep.data.tasks.span import Span


class TrainSamples:
    def __init__(self, spans: Sequence[Span], blend: Blend, padding: Padding, seed: int) -> None:
        self.spans = spans
        self.order = TrainOrder([span.whole_rows for span in spans], blend, seed)
        self._padding = padding
        self._seed = seed

    def batch(self, numbers: Sequence[int]) -> Batch:
        """The samples with these global numbers, which count from 0 without end."""
        return self._padding.batch([self._row(int(number)) for number in numbers])

    def _row(self, number: int) -> Row:
        source, row = self.order.locate(number)
        return self.spans[source].row(
            row * self.spans[source].task.length, rng.key(self._seed, "sample", number)
        )


class ValidationSamples:
    def __init__(
        self, spans: Sequence[Span], shares: Sequence[Fraction], padding: Padding, cap: int | None
    ) -> None:
        self.spans = spans
        self.order = ValidationOrder([span.rows for span in spans], shares, cap)
        self._padding = padding

    def __len__(self) -> int:
        return len(self.order)

    def batch(self, numbers: Sequence[int]) -> Batch:
        """The samples with these numbers. One past the end is a filler row with no counted target."""
        return self._padding.batch([self._row(int(number)) for number in numbers])

    def _row(self, number: int) -> Row:
        if number >= len(self):
            return Row()
        source, row = self.order.locate(number)
        # With no seed in the key, all runs are scored on the same masks.
        return self.spans[source].row(row * self.spans[source].task.length, rng.key("held out", source, row))
