"""The optimizer state that one rank owns, as the updates and checkpoints read and write it."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megadeep.config.optimizer import OptimizerName
from megadeep.parallel.shard import Shard

# What each optimizer keeps of a tensor, all in fp32.
KINDS: dict[OptimizerName, tuple[str, ...]] = {
    "adamw": ("weight", "exp_avg", "exp_avg_sq"),
    "muon": ("weight", "momentum"),
}


@dataclass(frozen=True)
class OptimizerShard:
    """A data rank's ZeRO partition of one flat buffer: fp32 master weights and their optimizer's state."""

    shards: list[tuple[Shard, int]]  # each with its offset in the flat tensors
    primary: bool  # true on exactly one of the ranks that hold these elements
    state: dict[str, Tensor]  # by the `KINDS` of one optimizer

    @property
    def optimizer(self) -> OptimizerName:
        return next(name for name, kinds in KINDS.items() if self.state.keys() == set(kinds))

    def views(self, kind: str) -> Iterator[tuple[Shard, Tensor]]:
        return self.views_of(self.state[kind])

    def views_of(self, flat: Tensor) -> Iterator[tuple[Shard, Tensor]]:
        """The same for any tensor that is laid out as the state is, such as the gradient."""
        return ((shard, flat[offset : offset + len(shard.span)]) for shard, offset in self.shards)
