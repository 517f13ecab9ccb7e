"""A grown model's weights and optimizer state, from those of its source."""

from dataclasses import replace

import torch
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.convert.origins import Origin
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard

# A weight that is multiplied by a factor has its gradient divided by it.
_POWER_OF_FACTOR = {"weight": 1, "exp_avg": -1, "momentum": -1, "exp_avg_sq": -2}


def grown_state(checkpoint: Checkpoint, origins: dict[Shard, Origin], seed: int) -> list[OptimizerShard]:
    sources = {shard: replace(shard, tensor=origin.source) for shard, origin in origins.items()}
    states = {
        shard: {kind: torch.zeros(len(shard.span)) for kind in checkpoint.record_of(source).kinds}
        for shard, source in sources.items()
    }
    checkpoint.read(
        (sources[shard], kind, flat)
        for shard, state in states.items()
        for kind, flat in state.items()
        if kind == "exp_avg_sq" or not origins[shard].fresh
    )
    for shard, state in states.items():
        if origins[shard].fresh:
            _start(shard, state, origins[shard].factor, seed)
        else:
            for kind, flat in state.items():
                flat.mul_(origins[shard].factor ** _POWER_OF_FACTOR[kind])
    return [OptimizerShard([(shard, 0)], primary=True, state=state) for shard, state in states.items()]


def _start(shard: Shard, state: dict[str, Tensor], factor: float, seed: int) -> None:
    if factor:
        shard.write_initial_values(seed, state["weight"])
        state["weight"].mul_(factor)
    # Adam's bias correction counts the whole run's updates. From a second moment of zero, all new layers
    # would take steps of several times the learning rate, so they start with their neighbour's mean.
    if (squares := state.get("exp_avg_sq")) is not None:
        squares.fill_(squares.mean())
