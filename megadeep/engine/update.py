"""The end of a step: one all-reduce and one read tell every rank whether to update, and at what scale."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist

from megadeep.engine.layer_signals import LayerSignals
from megadeep.optim.sharded import ShardedOptimizer

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Outcome(NamedTuple):
    loss: float = 0.0  # the mean over the whole batch's counted tokens
    grad_norm: float = 0.0  # of that mean, before clipping
    tokens: int = 0
    skipped: bool = False  # because one of the first two is not finite
    flops: float = 0.0


class Update:
    """Turns the reduced gradients into an update. It is collective."""

    def __init__(
        self, optimizer: ShardedOptimizer, signals: LayerSignals, batch_tokens: int, clip_norm: float
    ) -> None:
        self.optimizer, self.signals, self.batch_tokens, self.clip_norm = (
            optimizer,
            signals,
            batch_tokens,
            clip_norm,
        )
        # No rank knows beforehand how many of the batch's tokens count. The passes assume that all do.
        self.loss_weight = 1 / batch_tokens
        self.sums = torch.zeros(4, dtype=torch.float64, device=optimizer.memory[0].weights.device)
        self.totals = self.sums[:2]  # the passes add [loss, counted tokens]
        self._squared_norm, self._flops = self.sums[2:]
        self.lr, self.outcome = 0.0, Outcome()

    def begin(self, lr: float, flops: float) -> None:
        """`flops` is this rank's term of the whole batch's."""
        self.lr = lr
        self.sums.zero_()
        if flops:
            self._flops.fill_(flops)

    def run(self) -> None:
        self.optimizer.add_squared_norm(self._squared_norm)
        dist.all_reduce(self.sums)
        loss, tokens, squared_norm, flops = self.sums.tolist()
        scale = self.batch_tokens / max(tokens, 1)
        norm = scale * math.sqrt(squared_norm)
        skipped = not math.isfinite(loss + norm)
        self.outcome = Outcome(loss / max(tokens, 1), norm, int(tokens), skipped, flops)
        if self.outcome.skipped and not self.signals.active:  # They say where the gradient went wrong.
            self.signals.begin()
        if self.signals.active:
            self.signals.before_update(scale)
        if not self.outcome.skipped:
            clipped = 0 < self.clip_norm < norm
            self.optimizer.update(self.lr, scale * (self.clip_norm / (norm + _CLIP_EPS) if clipped else 1))
