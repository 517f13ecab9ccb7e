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
from megadeep.monitor.plateau import unigram_entropy

_TOKENS_FOR_ENTROPY = 1 << 18
_LEAST_FIXED, _MOST_FIXED = 8, 32  # sequences

Ranges = Sequence[tuple[int, int]]  # of sample numbers, ascending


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

    def unigram_entropy(self, first: int = 0) -> float:
        """Estimated from the samples from `first` on."""
        count = -(-_TOKENS_FOR_ENTROPY // self.data.train.batch([first]).targets.size)
        targets = self.data.train.batch(range(first, first + count)).targets
        return unigram_entropy(targets[targets >= 0])

    def validation(self, samples: ValidationSamples) -> tuple[Iterator[MicroBatch], int]:
        """This rank's micro-batches, and how many they are."""
        return spread(samples.batch, len(samples), self.config.micro_batch, self.data_rank, self.data_ranks)

    def fixed(self, first: int) -> tuple[Iterator[MicroBatch], int]:
        """The same for a few training samples from `first` on, whatever the layout."""
        size = min(_MOST_FIXED, max(_LEAST_FIXED, self.config.global_batch))

        def fetch(numbers: range) -> Batch:
            batch = self.data.train.batch([first + min(number, size - 1) for number in numbers])
            batch.targets[max(0, size - numbers.start) :] = IGNORE
            return batch

        return spread(fetch, size, self.config.micro_batch, self.data_rank, self.data_ranks)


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
    """Reads the next steps' micro-batches in a thread, and starts anew after a rollback."""

    def __init__(self, reads_data: bool) -> None:
        self.reads_data = reads_data
        self._batches: Batches | None = None
        self._ahead: Prefetcher[list[MicroBatch]] | None = None

    def take(
        self, batches: Batches, done: Progress, skipped: Ranges, last: int
    ) -> tuple[int, list[MicroBatch]]:
        """The next step's first sample, and its micro-batches: none on a stage in the middle.

        It reads no further than step `last`.
        """
        size = batches.config.global_batch

        def fetch(step: int) -> list[MicroBatch]:
            return batches.for_step(step, first_sample(skipped, done.samples, size, step - done.step - 1))

        if self.reads_data and batches is not self._batches:
            self.close()
            self._batches, self._ahead = batches, Prefetcher(fetch, done.step + 1, last + 1)
        return first_sample(skipped, done.samples, size), next(self._ahead) if self._ahead else []

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()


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
