"""The optimizer state that one rank owns, as the updates and checkpoints read and write it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from megadeep.optim.traits import BUILT_IN
from megadeep.parallel.shard import Shard


@dataclass(frozen=True)
class OptimizerShard:
    """A data rank's ZeRO partition of one flat buffer: fp32 master weights and their optimizer's state."""

    shards: list[tuple[Shard, int]]  # each with its offset in the flat tensors
    primary: bool  # true on exactly one of the ranks that hold these elements
    state: dict[str, Tensor]  # "weight" first, and then what the optimizer keeps
    optimizer: str | None  # None: there is only the weight, as of a frozen tensor

    @classmethod
    def before_training(cls, shard: Shard, weight: Tensor, zeros: Tensor) -> "OptimizerShard":
        """A tensor for a checkpoint at step 0, with AdamW's moments at zero. Any optimizer can use it."""
        state = {"weight": weight} | dict.fromkeys(BUILT_IN["adamw"].state, zeros[: len(weight)])
        return cls([(shard, 0)], True, state, "adamw")

    def part(self, start: int, stop: int) -> "OptimizerShard":
        """Elements `start` to `stop` of the flat tensors, as views."""
        shards = [
            (shard.part(max(0, start - offset), stop - offset), max(0, offset - start))
            for shard, offset in self.shards
            if offset < stop and offset + len(shard.span) > start
        ]
        return replace(
            self, shards=shards, state={kind: flat[start:stop] for kind, flat in self.state.items()}
        )

    def views(self, kind: str) -> Iterator[tuple[Shard, Tensor]]:
        return self.views_of(self.state[kind])

    def views_of(self, flat: Tensor) -> Iterator[tuple[Shard, Tensor]]:
        """The same for any tensor that is laid out as the state is, such as the gradient."""
        return ((shard, flat[offset : offset + len(shard.span)]) for shard, offset in self.shards)
