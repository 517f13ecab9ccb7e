"""The cross-entropy of split logits together with their log-sum-exp, with a gradient through both."""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops.cross_entropy import Objective
from megadeep.parallel.vocabulary import VocabularyTable


def cross_entropy_and_log_z(
    head: VocabularyTable, x: Tensor, targets: Tensor, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    """Returns both for each token, at the cost of `head.cross_entropy`.

    Where a target is negative, the two values mean nothing, and their gradients reach no logit.
    """
    objective = Objective(head.ids, head.size, label_smoothing)
    return _CrossEntropyAndLogZ.apply(head.padded_logits(x), targets.long().contiguous(), objective, head)


class _CrossEntropyAndLogZ(torch.autograd.Function):
    """Computes the cross-entropy and the log-sum-exp. Backward overwrites the logits with their gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, objective: Objective, head: VocabularyTable
    ) -> tuple[Tensor, Tensor]:
        steps = head.backend.cross_entropy
        summaries = head.group.from_all(steps.summarise(logits, targets, objective))
        log_z, cross_entropy = steps.combine(summaries, targets, objective)
        ctx.save_for_backward(logits, targets, log_z)
        ctx.set_materialize_grads(False)
        ctx.call = steps, objective
        return cross_entropy, log_z

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, log_z_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, targets, log_z), (steps, objective) = ctx.saved_tensors, ctx.call
        grad = torch.zeros_like(log_z) if grad is None else grad
        of_logits = steps.differentiate(logits.detach(), targets, log_z.detach(), grad, objective, log_z_grad)
        return of_logits, None, None, None
