"""The optimizer state that one rank owns, as checkpoints read and write it."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megadeep.parallel.shard import Shard


@dataclass(frozen=True)
class OptimizerShard:
    """A data rank's ZeRO partition of one flat buffer: fp32 master weights and Adam's moments."""

    shards: list[tuple[Shard, int]]  # each with its offset in the flat tensors
    primary: bool  # true on exactly one of the ranks that hold these elements
    state: dict[str, Tensor]  # "weight", "exp_avg", "exp_avg_sq"

    def views(self, kind: str) -> Iterator[tuple[Shard, Tensor]]:
        flat = self.state[kind]
        return ((shard, flat[offset : offset + len(shard.span)]) for shard, offset in self.shards)
