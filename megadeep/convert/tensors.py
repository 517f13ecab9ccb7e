"""Writing a grown model's weights and optimizer state, a few tensors at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megadeep.checkpoint.rank_file import Contribution, RankFile
from megadeep.checkpoint.reader import Checkpoint
from megadeep.convert.origins import Origin
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard

_ELEMENTS_PER_FILE = 1 << 24
# A weight that is multiplied by a factor has its gradient divided by it.
_POWER_OF_FACTOR = {"weight": 1, "exp_avg": -1, "momentum": -1, "exp_avg_sq": -2}


def write_tensors(
    checkpoint: Checkpoint, shards: list[Shard], origin_of: Callable[[str], Origin], seed: int, folder: Path
) -> Contribution:
    """Writes the whole tensors `shards` into rank files in `folder`, and returns the manifest's entries."""
    written = Contribution({}, {})
    for number, group in enumerate(_groups(shards)):
        file = RankFile(number, _grown(checkpoint, {shard: origin_of(shard.name) for shard in group}, seed))
        files, tensors = file.write(folder, file.live)
        written.files.update(files)
        written.tensors.update(tensors)
        del file  # Before the next one is read.
    return written


def _groups(shards: list[Shard]) -> Iterator[list[Shard]]:
    group: list[Shard] = []
    elements = 0
    for shard in shards:
        if group and elements + len(shard.span) > _ELEMENTS_PER_FILE:
            yield group
            group, elements = [], 0
        group.append(shard)
        elements += len(shard.span)
    yield group


def _grown(checkpoint: Checkpoint, origins: dict[Shard, Origin], seed: int) -> list[OptimizerShard]:
    sources = {shard: replace(shard, name=origin.source) for shard, origin in origins.items()}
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
