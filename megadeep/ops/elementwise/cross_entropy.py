"""The cross-entropy's steps as one launch each."""

import torch
from torch import Tensor

from megadeep.ops.cross_entropy import CrossEntropy, Objective
from megadeep.ops.elementwise.launch import Launcher, require
from megadeep.ops.native import IS_BFLOAT16

_SUMMARISE, _COMBINE, _DIFFERENTIATE = range(3)  # the steps of `CrossEntropy` in csrc/elementwise.h


class NativeCrossEntropy(CrossEntropy):
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def summarise(self, logits: Tensor, targets: Tensor, objective: Objective) -> Tensor:
        summary = targets.new_empty((1, 3, len(targets)), dtype=torch.float32)
        self._launch(_SUMMARISE, objective, logits, targets, summary, None, None)
        return summary

    def combine(self, summaries: Tensor, targets: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        require(summaries, (len(summaries), 3, len(targets)), torch.float32)
        log_sums, losses = summaries.new_empty(len(targets)), summaries.new_empty(len(targets))
        self._launch(_COMBINE, objective, None, targets, summaries, log_sums, losses)
        return log_sums, losses

    def differentiate(
        self,
        logits: Tensor,
        targets: Tensor,
        log_sums: Tensor,
        grad: Tensor,
        objective: Objective,
        log_sums_grad: Tensor | None = None,
    ) -> Tensor:
        grad = grad.contiguous()
        require(log_sums, targets.shape, torch.float32)
        require(grad, targets.shape, torch.float32)
        if log_sums_grad is not None:
            log_sums_grad = log_sums_grad.contiguous()[None]
            require(log_sums_grad, (1, len(targets)), torch.float32)
        self._launch(_DIFFERENTIATE, objective, logits, targets, log_sums_grad, log_sums, grad)
        return logits

    def _launch(
        self,
        step: int,
        objective: Objective,
        logits: Tensor | None,
        targets: Tensor,
        summaries: Tensor | None,
        log_sums: Tensor | None,
        losses: Tensor | None,
    ) -> None:
        (ids, vocabulary, *penalties), rows = objective, len(targets)
        require(targets, (rows,), torch.int64)
        bfloat16, columns = False, 0
        if logits is not None:
            bfloat16, columns = IS_BFLOAT16[logits.dtype], max(logits.shape[1], len(ids))
            require(logits, (rows, columns), logits.dtype)
        ranks = 1 if summaries is None else len(summaries)
        numbers = rows, bfloat16, step, columns, ids.start, len(ids), vocabulary, ranks, *penalties
        self.launcher.launch("cross_entropy", numbers, (logits, targets, summaries, log_sums, losses))
