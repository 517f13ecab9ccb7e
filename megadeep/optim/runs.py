"""A rank's optimizer state as runs of elements that train alike, for multi-tensor kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.optim.memory import LONGEST_PIECE, FlatMemory
from megadeep.optim.scaling import Hyperparameters

HyperparametersOf = Callable[[TensorSpec], Hyperparameters]
Runs = dict[str, list[Tensor]]  # parallel lists of flat views, by the state's kinds and "gradient"


def runs_alike(
    memory: Iterable[FlatMemory], of: HyperparametersOf, across_padding: bool = True
) -> dict[Hyperparameters, Runs]:
    """Neighbours that agree form one run. It spans the padding between them, which AdamW leaves at zero."""
    found: dict[Hyperparameters, Runs] = defaultdict(lambda: defaultdict(list))
    for held in memory:
        spans: list[tuple[Hyperparameters, int, int]] = []
        for shard, start in held.owned.shards:
            hyperparameters, stop = of(shard.tensor), start + len(shard.span)
            if spans and spans[-1][0] == hyperparameters and (across_padding or spans[-1][2] == start):
                start = spans.pop()[1]
            spans.append((hyperparameters, start, stop))
        for hyperparameters, start, stop in spans:
            for kind, flat in held.own_tensors.items():
                found[hyperparameters][kind] += flat[start:stop].split(LONGEST_PIECE)
    return dict(found)
