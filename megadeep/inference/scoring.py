"""A model's summed loss on samples, on any layout. With no backward pass, the stages need no schedule."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.data.sampling.samples import ValidationSamples
from megadeep.model.stage import Stage
from megadeep.parallel.layout import Layout
from megadeep.parallel.world import World
from megadeep.train.batches import as_tensors


class Totals(NamedTuple):
    loss: float
    targets: np.ndarray  # how often each id was counted


@torch.no_grad()
def score(
    stage: Stage,
    samples: ValidationSamples,
    micro_batch: int,
    layout: Layout,
    device: torch.device,
    world: World,
    on_progress: Callable[[], None],
) -> Totals:
    (plan,), spec = stage.plans, stage.spec
    to_next_stage = layout.ranks // layout.pipeline
    loss = torch.zeros(1, dtype=torch.float64, device=device)
    targets_seen = torch.zeros(spec.vocabulary.size, dtype=torch.int64)
    for first in range(
        layout.data_rank_of(world.rank) * micro_batch, len(samples), layout.data * micro_batch
    ):
        inputs, targets = as_tensors(
            samples.batch(range(first, min(first + micro_batch, len(samples)))), None
        )
        received = None
        if layout.stage_of(world.rank):
            received = _room_for_stream(stage, targets.numel(), device)
            dist.recv(received, world.rank - to_next_stage)
        stream = stage(inputs.to(device), received)
        if plan.last:
            losses = stage.head.cross_entropy(stream, targets.flatten().to(device))
            if stage.runtime.group.rank == 0:
                loss += losses.sum(dtype=torch.float64)
                targets_seen += targets[targets >= 0].bincount(minlength=len(targets_seen))
        else:
            dist.send(stream.contiguous(), world.rank + to_next_stage)
        on_progress()
    dist.all_reduce(loss := loss.cpu())
    dist.all_reduce(targets_seen)
    return Totals(float(loss), targets_seen.numpy())


def _room_for_stream(stage: Stage, tokens: int, device: torch.device) -> Tensor:
    depth, layers = next(iter(stage.plans[0].layers.items()))
    with_encoder_output = depth.has_cross_attention and layers.start > 0
    return torch.empty(tokens * (1 + with_encoder_output), stage.spec.config.hidden, device=device)
