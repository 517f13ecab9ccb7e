"""A grown model's weights and optimizer state, from those of its source."""

from dataclasses import replace

import torch
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.convert.origins import Origin
from megadeep.optim.state import OptimizerShard
from megadeep.optim.traits import BUILT_IN
from megadeep.parallel.shard import Shard

# A weight that is multiplied by a factor has its gradient divided by it.
_POWER_OF_FACTOR = {"weight": 1, "exp_avg": -1, "momentum": -1, "exp_avg_sq": -2}


def grown_state(checkpoint: Checkpoint, origins: dict[Shard, Origin], seed: int) -> list[OptimizerShard]:
    sources = {shard: replace(shard, tensor=origin.source) for shard, origin in origins.items()}
    states, optimizers = {}, {}
    for shard, source in sources.items():
        record, origin = checkpoint.record_of(source), origins[shard]
        # How a user's state follows a factor is unknown. With none stored, it starts anew, as after a thaw.
        keeps_state = record.optimizer in BUILT_IN or (origin.factor == 1 and not origin.fresh)
        optimizers[shard] = record.optimizer if keeps_state else None
        kinds = record.kinds if keeps_state else ("weight",)
        states[shard] = {kind: torch.zeros(len(shard.span)) for kind in kinds}
    checkpoint.read(
        (sources[shard], kind, flat)
        for shard, state in states.items()
        for kind, flat in state.items()
        if kind == "exp_avg_sq" or not origins[shard].fresh
    )
    for shard, state in states.items():
        if origins[shard].fresh:
            _start(shard, state, origins[shard].factor, seed)
        elif origins[shard].factor != 1:
            for kind, flat in state.items():
                flat.mul_(origins[shard].factor ** _POWER_OF_FACTOR[kind])
    return [OptimizerShard([(shard, 0)], True, state, optimizers[shard]) for shard, state in states.items()]


def _start(shard: Shard, state: dict[str, Tensor], factor: float, seed: int) -> None:
    if factor:
        shard.write_initial_values(seed, state["weight"])
        state["weight"].mul_(factor)
    # Adam's bias correction counts the whole run's updates. From a second moment of zero, all new layers
    # would take steps of several times the learning rate, so they start with their neighbour's mean.
    if (squares := state.get("exp_avg_sq")) is not None:
        squares.fill_(squares.mean())
