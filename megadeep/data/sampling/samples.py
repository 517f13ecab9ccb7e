"""From sample numbers to batches, whatever a sample holds."""

from collections.abc import Sequence

from megadeep import rng
from megadeep.data.batch import Batch, Padding, Row
from megadeep.data.sampling.order import TrainOrder, ValidationOrder
from megadeep.data.sampling.schedule import DataSchedule
from megadeep.data.tasks.hops import Hops
from megadeep.data.tasks.span import Span, Task


class TrainSamples:
    def __init__(self, tasks: Sequence[Task], schedule: DataSchedule, padding: Padding) -> None:
        self.spans = [Span(task, 0, shard.cut) for task, shard in zip(tasks, schedule.shards, strict=True)]
        self.order = TrainOrder(schedule)
        self._padding = padding

    def batch(self, numbers: Sequence[int]) -> Batch:
        """The samples with these global numbers, which count from 0 without end."""
        return self._padding.batch([self._row(int(number)) for number in numbers])

    def _row(self, number: int) -> Row:
        shard, slot = self.order.locate(number)
        return self.spans[shard].row(slot, rng.key(self.order.schedule.seed, "sample", number))


class ValidationSamples:
    def __init__(self, spans: Sequence[Span], padding: Padding, cap: int | None, first: int = 0) -> None:
        """If `spans` are only a part of the validation data, `first` is the first one's index in it."""
        self.spans, self._first = spans, first
        fingerprints = [span.corpus.content.fingerprint for span in spans]
        self.order = ValidationOrder([span.rows for span in spans], fingerprints, cap)
        self._padding = padding

    def __len__(self) -> int:
        return len(self.order)

    def part(self, start: int, stop: int, cap: int | None) -> "ValidationSamples":
        """Returns the samples of the spans from `start` to `stop`, at most `cap` of them."""
        return ValidationSamples(self.spans[start:stop], self._padding, cap, start)

    @property
    def is_capped(self) -> bool:
        return len(self) < sum(self.order.sizes)

    @property
    def has_examples(self) -> bool:
        return any(span.corpus.example_lengths is not None for span in self.spans)

    @property
    def are_hops(self) -> bool:
        return any(isinstance(span.task, Hops) for span in self.spans)

    def batch(self, numbers: Sequence[int]) -> Batch:
        """Returns the samples with these numbers. A number past the end gives a row of padding."""
        return self._padding.batch([self._row(int(number)) for number in numbers])

    def _row(self, number: int) -> Row:
        if number >= len(self):
            return Row()
        shard, row = self.order.locate(number)
        span = self.spans[shard]
        # With no seed in the key, all runs are scored on the same masks.
        return span.row(row * span.task.length, rng.key("held out", self._first + shard, row))
