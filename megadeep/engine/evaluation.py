"""A model's loss on any layout, for training and for `megadeep eval`.

With no backward pass the stages need no schedule: each passes micro-batches on as they come.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, product

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.engine import messages
from megadeep.model.stage import MicroBatch, Stage
from megadeep.parallel.layout import Layout

_ROUND_PER_RANK = (
    4  # Under DualPipeV, so many micro-batches go out for each pipeline rank before they return.
)


@dataclass(frozen=True)
class Evaluator:
    stage: Stage
    layout: Layout
    shape: tuple[int, int]  # of a micro-batch: sequences, and tokens in each

    @torch.no_grad()
    def summed_loss(
        self,
        batches: Iterable[MicroBatch],
        count: int,
        dropout: bool = False,
        on_progress: Callable[[], None] = lambda: None,
    ) -> tuple[float, int]:
        """The cross-entropy and the counted tokens of `count` micro-batches on each data rank.

        It is collective. Only the ranks of the first and the last stage read `batches`.
        """
        stage, layout, rank, batches = self.stage, self.layout, dist.get_rank(), iter(batches)
        plans, device = stage.plans, stage.runtime.backend.device
        place, stride = layout.stage_of(rank), layout.ranks // layout.pipeline
        folds = len(plans) > 1
        turns, at_once = (
            folds and place == layout.pipeline - 1,
            _ROUND_PER_RANK * layout.pipeline if folds else 1,
        )
        totals = torch.zeros(2, dtype=torch.float64, device=device)
        turning: deque[tuple[Tensor, Tensor]] = deque()
        for first in range(0, count, at_once):
            size = min(at_once, count - first)
            read = list(islice(batches, size)) if place == 0 or plans[-1].last else []
            for phase, index in product(range(len(plans)), range(size)):
                onward = -stride if phase else stride
                if place == phase == 0:
                    received, message = None, messages.pack(read[index][0]).to(device)
                else:
                    received, message = (
                        turning.popleft() if phase and turns else self._receive(phase, rank - onward)
                    )
                stream = stage(messages.unpack(message, self.shape[1], dropout), received, phase)
                if plans[phase].last:
                    targets = read[index][1].flatten().to(device)
                    add_losses(totals, stage, stage.head.cross_entropy(stream, targets), targets)
                elif turns and not phase:
                    turning.append((stream, message))
                else:
                    dist.send(stream.contiguous(), rank + onward)
                    dist.send(message, rank + onward)
                on_progress()
        dist.all_reduce(totals)
        loss, tokens = totals.tolist()
        return loss, int(tokens)

    def _receive(self, phase: int, sender: int) -> tuple[Tensor, Tensor]:
        config, runtime, (sequences, length) = self.stage.spec.config, self.stage.runtime, self.shape
        depth, layers = next(iter(self.stage.plans[phase].layers.items()))
        rows = sequences * length // (runtime.group.size if runtime.group.sequence else 1)
        with_encoder_output = depth.has_cross_attention and layers.start > 0
        device = runtime.backend.device
        stream = torch.empty(rows * (1 + with_encoder_output), config.hidden, device=device)
        message = torch.empty(sequences, 1 + length * len(config.stacks), dtype=torch.int64, device=device)
        dist.recv(stream, sender)
        dist.recv(message, sender)
        return stream, message


def add_losses(totals: Tensor, stage: Stage, losses: Tensor, targets: Tensor) -> None:
    """Adds a micro-batch to `totals`, [loss, counted tokens], on one of the tensor ranks that all have it."""
    if stage.runtime.group.rank == 0:
        totals += torch.stack([losses.detach().sum(dtype=torch.float64), (targets >= 0).sum()])
