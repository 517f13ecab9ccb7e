"""From global sample numbers to this rank's micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megadeep import rng
from megadeep.checkpoint.manifest import Progress
from megadeep.config.training import TrainConfig
from megadeep.data import IGNORE, Batch, Data, Prefetcher
from megadeep.data.sampling.samples import ValidationSamples
from megadeep.model.stage import Inputs, MicroBatch

Ranges = Sequence[tuple[int, int]]  # of sample numbers, ascending
OnFailure = Callable[[Exception], None]


@dataclass(frozen=True)
class Batches:
    """One data rank's share of each batch."""

    data: Data
    config: TrainConfig
    seed: int
    data_rank: int
    data_ranks: int

    def for_step(self, step: int, first_sample: int) -> list[MicroBatch]:
        share, size = self.config.global_batch // self.data_ranks, self.config.micro_batch
        first = first_sample + self.data_rank * share
        keys = rng.subkeys(rng.key(self.seed, "dropout", step), torch.arange(first, first + share))
        starts = range(0, share, size)
        return [
            as_tensors(
                self.data.train.batch(range(first + start, first + start + size)), keys[start : start + size]
            )
            for start in starts
        ]

    def validation(self, samples: ValidationSamples, failed: OnFailure) -> tuple[Iterator[MicroBatch], int]:
        """This rank's micro-batches, and how many they are. `failed` is told if one cannot be read."""
        return self._spread(samples.batch, len(samples), failed)

    def numbered(self, samples: Sequence[int], failed: OnFailure) -> tuple[Iterator[MicroBatch], int]:
        """The same for these training samples."""

        def fetch(places: range) -> Batch:
            batch = self.data.train.batch([samples[min(place, len(samples) - 1)] for place in places])
            batch.targets[max(0, len(samples) - places.start) :] = IGNORE
            return batch

        return self._spread(fetch, len(samples), failed)

    def _spread(
        self, fetch: Callable[[range], Batch], samples: int, failed: OnFailure
    ) -> tuple[Iterator[MicroBatch], int]:
        def fetch_or_fill(places: range) -> Batch:
            try:
                return fetch(places)
            except Exception as error:
                failed(error)
            # The other ranks wait for this one's pass, so it makes one on rows that count for nothing.
            return self.data.valid.batch([len(self.data.valid)] * len(places))

        return spread(fetch_or_fill, samples, self.config.micro_batch, self.data_rank, self.data_ranks)


def spread(
    fetch: Callable[[range], Batch], samples: int, size: int, data_rank: int, data_ranks: int
) -> tuple[Iterator[MicroBatch], int]:
    """A data rank's micro-batches of `size` rows, and their number, which is the same on all ranks.

    Past `samples`, `fetch` must fill up with rows that count for nothing.
    """
    count = -(-samples // (size * data_ranks))
    starts = ((index * data_ranks + data_rank) * size for index in range(count))
    return (as_tensors(fetch(range(start, start + size)), None) for start in starts), count


class Feed:
    """Reads the micro-batches of the steps after `start`, up to step `last`, ahead in a thread."""

    def __init__(
        self, batches: Batches, start: Progress, skipped: Ranges, last: int, reads_data: bool
    ) -> None:
        self._batches, self._start, self._skipped = batches, start, skipped
        self._last, self._reads_data = last, reads_data
        self._ahead: Prefetcher[list[MicroBatch]] | None = None

    def take(self, done: Progress) -> tuple[int, list[MicroBatch]]:
        """The next step's first sample, and its micro-batches: none on a stage in the middle."""
        if self._reads_data and self._ahead is None:
            self._ahead = Prefetcher(self._fetch, self._start.step + 1, self._last + 1)
        return self._first_sample(done.step + 1), next(self._ahead) if self._ahead else []

    def settle(self) -> None:
        """Waits until the prefetch thread has nothing left to read. It then rests until the next `take`."""
        if self._ahead is not None:
            self._ahead.settle()

    def failure_ahead(self) -> BaseException | None:
        """What the next `take` would raise, if that is known already."""
        return self._ahead.failure_ahead() if self._ahead else None

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()

    def _first_sample(self, step: int) -> int:
        size, start = self._batches.config.global_batch, self._start
        return first_sample(self._skipped, start.samples, size, step - start.step - 1)

    def _fetch(self, step: int) -> list[MicroBatch]:
        return self._batches.for_step(step, self._first_sample(step))


def merged(ranges: Ranges) -> list[tuple[int, int]]:
    """Merges ranges into ascending order, with none that is empty or touches another."""
    result: list[tuple[int, int]] = []
    for start, stop in sorted((start, stop) for start, stop in ranges if start < stop):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def skipped_after_rollback(saved: Ranges, later: Ranges, position: int) -> list[tuple[int, int]]:
    """Returns the ranges of samples to skip after a rollback.

    What lies before the checkpoint's `position` stays as it was, trained or skipped.
    """
    past = [(start, min(stop, position)) for start, stop in saved if start < position]
    return past + [(max(start, position), stop) for start, stop in later if stop > position]


def first_sample(skipped: Ranges, position: int, batch: int, later: int = 0) -> int:
    """Where the next batch starts, or the one `later` after it. No batch touches a skipped range."""
    for start, stop in skipped:
        if stop > position:
            room = max(0, start - position) // batch
            if later < room:
                break
            position, later = stop, later - room
    return position + later * batch


def as_tensors(batch: Batch, keys: Tensor | None) -> MicroBatch:
    source = None if batch.source is None else torch.from_numpy(batch.source)
    return Inputs(torch.from_numpy(batch.inputs), source, keys), torch.from_numpy(batch.targets)
