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
        self._sums = torch.zeros(3, dtype=torch.float64, device=optimizer.memory[0].weights.device)
        self.totals, self._squared_norm = (
            self._sums[:2],
            self._sums[2],
        )  # the passes add [loss, counted tokens]
        self.lr, self.outcome = 0.0, Outcome()

    def begin(self, lr: float) -> None:
        self.lr = lr
        self._sums.zero_()

    def run(self) -> None:
        self.optimizer.add_squared_norm(self._squared_norm)
        dist.all_reduce(self._sums)
        loss, tokens, squared_norm = self._sums.tolist()
        scale = self.batch_tokens / max(tokens, 1)
        norm = scale * math.sqrt(squared_norm)
        self.outcome = Outcome(loss / max(tokens, 1), norm, int(tokens), not math.isfinite(loss + norm))
        if self.outcome.skipped and not self.signals.active:  # They say where the gradient went wrong.
            self.signals.begin()
        if self.signals.active:
            self.signals.before_update(scale)
        if not self.outcome.skipped:
            clipped = 0 < self.clip_norm < norm
            self.optimizer.update(self.lr, scale * (self.clip_norm / (norm + _CLIP_EPS) if clipped else 1))
