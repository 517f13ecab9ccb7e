"""The end of a step: one all-reduce and one read tell every rank whether to update, and at what scale."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from megadeep.engine.layer_signals import LayerSignals
from megadeep.model.own.losses import AddedLosses
from megadeep.model.stage import MicroBatch
from megadeep.optim.sharded import ShardedOptimizer

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Outcome(NamedTuple):
    loss: float = 0.0  # the mean over the whole batch's counted tokens, plus the added losses
    grad_norm: float = 0.0  # of that mean, before clipping
    tokens: int = 0
    skipped: bool = False  # because one of the first two is not finite
    flops: float = 0.0
    added_losses: Mapping[str, float] = {}


class Update:
    """Turns the reduced gradients into an update. It is collective."""

    def __init__(
        self,
        optimizer: ShardedOptimizer,
        signals: LayerSignals,
        batch_shape: tuple[int, int],
        clip_norm: float,
        added_names: tuple[str, ...] | None = None,
    ) -> None:
        """`batch_shape` is the whole batch's. `added_names` are the losses that layers add, if any may."""
        self.optimizer, self.signals, self.clip_norm = optimizer, signals, clip_norm
        self.sequences, self.batch_tokens = batch_shape[0], math.prod(batch_shape)
        # No rank knows beforehand how many of the batch's tokens count. The passes assume that all do.
        self.loss_weight = 1 / self.batch_tokens
        device = optimizer.device
        self.added_names = added_names or ()
        self.sums = torch.zeros(4 + len(self.added_names), dtype=torch.float64, device=device)
        self.totals = self.sums[:2]  # the passes add [loss, counted tokens]
        self._squared_norm, self._flops = self.sums[2:4]
        self.added_losses: AddedLosses | None = None
        if added_names is not None:
            weight = torch.full((), 1 / self.sequences, device=device)
            self.added_losses = AddedLosses(added_names, self.sums[4:], weight)
        self.lr, self.outcome = 0.0, Outcome()

    def begin(self, lr: float, flops: int, counted: Sequence[MicroBatch]) -> None:
        """`flops` and `counted` are this rank's terms of the whole batch's FLOPs and micro-batches."""
        self.lr = lr
        if self.added_losses is not None and self.added_names:
            self._weigh(self.added_losses, sum(int((targets >= 0).sum()) for _, targets in counted))
        self.sums.zero_()
        if flops:
            self._flops.fill_(float(flops))

    def _weigh(self, added: AddedLosses, own_tokens: int) -> None:
        """Sets the weight of the losses that layers add.

        They are means over sequences, so the weight must undo the scale that `run` applies.
        """
        dist.all_reduce(self.sums.fill_(own_tokens))
        added.weight.copy_(self.sums[0].clamp(min=1) / (self.batch_tokens * self.sequences))

    def run(self) -> None:
        self.optimizer.add_squared_norm(self._squared_norm)
        dist.all_reduce(self.sums)
        total, tokens, squared_norm, flops, *terms = self.sums.tolist()
        added = {name: term / self.sequences for name, term in zip(self.added_names, terms, strict=True)}
        loss, scale = total / max(tokens, 1) + sum(added.values()), self.batch_tokens / max(tokens, 1)
        norm = scale * math.sqrt(squared_norm)
        skipped = not math.isfinite(loss + norm)
        self.outcome = Outcome(loss, norm, int(tokens), skipped, flops, added)
        if skipped:
            if not self.signals.active:  # They say where the gradient went wrong.
                self.signals.begin()
            for memory in self.optimizer.on_device():
                with self.signals.updating(memory, scale):
                    pass
            return
        clipping = self.clip_norm / (norm + _CLIP_EPS) if 0 < self.clip_norm < norm else 1
        observer = partial(self.signals.updating, gradient_scale=scale) if self.signals.active else None
        self.optimizer.update(self.lr, scale * clipping, observer)
