"""From global sample numbers to this rank's micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megadeep import rng
from megadeep.config.training import TrainConfig
from megadeep.data import Batch, Data
from megadeep.model.stage import Inputs, MicroBatch
from megadeep.monitor.plateau import unigram_entropy

_TOKENS_FOR_ENTROPY = 1 << 18


@dataclass(frozen=True)
class Batches:
    data: Data
    config: TrainConfig
    seed: int
    data_rank: int
    data_ranks: int
    least_count: int = 1  # of micro-batches that the schedule can run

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

    def unigram_entropy(self) -> float:
        """Estimated from the run's first samples."""
        count = -(-_TOKENS_FOR_ENTROPY // self.data.train.batch([0]).targets.size)
        targets = self.data.train.batch(range(count)).targets
        return unigram_entropy(targets[targets >= 0])

    @property
    def held_out_count(self) -> int:
        """Micro-batches on each data rank; the last ones are filled with rows that count for nothing."""
        count = -(-len(self.data.valid) // (self.config.micro_batch * self.data_ranks))
        return count and max(count, self.least_count)

    def held_out(self) -> Iterator[MicroBatch]:
        size = self.config.micro_batch
        for index in range(self.held_out_count):
            first = (index * self.data_ranks + self.data_rank) * size
            yield as_tensors(self.data.valid.batch(range(first, first + size)), None)


def as_tensors(batch: Batch, keys: Tensor | None) -> MicroBatch:
    source = None if batch.source is None else torch.from_numpy(batch.source)
    return Inputs(torch.from_numpy(batch.inputs), source, keys), torch.from_numpy(batch.targets)
