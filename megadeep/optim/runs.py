"""A rank's optimizer state as runs of elements that train alike, for multi-tensor kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from megadeep.optim.memory import LONGEST_PIECE, FlatMemory
from megadeep.parallel.shard import ParameterGroup, Shard


class Hyperparameters(NamedTuple):
    """Those of one whole tensor."""

    lr_multiplier: float
    eps: float
    weight_decay: float


HyperparametersOf = Callable[[Shard, ParameterGroup], Hyperparameters]
Runs = dict[str, list[Tensor]]  # parallel lists of flat views, by the state's kinds and "gradient"


def runs_alike(memory: Iterable[FlatMemory], of: HyperparametersOf) -> dict[Hyperparameters, Runs]:
    """Neighbours that agree form one run, with the padding between them, which stays zero."""
    found: dict[Hyperparameters, Runs] = defaultdict(lambda: defaultdict(list))
    for held in memory:
        flats, group = held.owned.state | {"gradient": held.own_gradients}, held.buffer.parameter_group
        spans = [(of(shard, group), offset, offset + len(shard.span)) for shard, offset in held.owned.shards]
        for hyperparameters, neighbours in groupby(spans, key=lambda span: span[0]):
            run = list(neighbours)
            for kind, flat in flats.items():
                found[hyperparameters][kind] += flat[run[0][1] : run[-1][2]].split(LONGEST_PIECE)
    return dict(found)
