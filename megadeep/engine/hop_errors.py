"""The share of `builtin:hops`' labels that a model gets wrong at each number of hops, on any layout."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.data.tasks.hops import MOST_HOPS, NONE
from megadeep.model.stage import Inputs, Stage
from megadeep.world import World

_PREFIX = "wrong/hops-"


class HopErrors:
    """Counts during an evaluation's own passes. The counts stay on the device, so that no pass waits."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        # By a sequence's first id: the positions that are wrong, and those whose label is a symbol.
        self._counts = torch.zeros(
            NONE + 1 + MOST_HOPS, 2, dtype=torch.int64, device=stage.runtime.backend.device
        )

    def add(self, inputs: Inputs, stream: Tensor, labels: Tensor) -> None:
        """Counts a micro-batch on the last stage. All of its tensor ranks must call it."""
        group, shape = self._stage.runtime.context_group, labels.shape
        labels = self._stage.held_targets(labels)
        counted = (labels >= 0) & (labels < NONE)
        wrong = counted & (self._stage.head.likeliest(stream) != labels)
        wrong, counted = (group.in_place(each, shape.numel()).view(shape) for each in (wrong, counted))
        self._counts.index_add_(0, inputs.tokens[:, 0], torch.stack([wrong, counted], dim=2).sum(dim=1))

    def shares(self, world: World) -> dict[str, float]:
        """Returns `wrong/hops-K` for each K that had a label. It is collective."""
        counts = self._counts.cpu()
        if world.size > 1:
            # Tensor ranks all hold the same counts, which cancels in a share. The sum goes over the hosts,
            # as NCCL would take memory for a collective of a new size.
            dist.all_reduce(counts, group=world.group)
        by_hops = enumerate(counts[NONE + 1 :].tolist(), 1)
        return {f"{_PREFIX}{hops}": wrong / counted for hops, (wrong, counted) in by_hops if counted}


def describe_errors(metrics: Mapping[str, float]) -> str:
    """Writes the `wrong/hops-K` among the metrics on one line, which is empty if there are none."""
    found = (key for key in metrics if key.startswith(_PREFIX))
    return ", ".join(f"k={key.removeprefix(_PREFIX)} {metrics[key]:.1%}" for key in found)
