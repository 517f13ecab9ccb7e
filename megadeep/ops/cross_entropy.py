"""The cross-entropy of logits whose columns are split over ranks, in plain PyTorch and outside autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.ops.chunks import elements_at_once
from megadeep.ops.norm import widen


class Objective(NamedTuple):
    ids: range  # of this rank's columns; any further columns are padding
    vocabulary: int
    label_smoothing: float = 0.0
    z_loss: float = 0.0


def find_ids(wanted: Tensor, ids: range) -> tuple[Tensor, Tensor]:
    """Each id's place among a rank's `ids`, and whether it is there. Absent ones spread over all places."""
    offsets = wanted - ids.start
    places = offsets % len(ids)
    return places, places == offsets


class CrossEntropy:
    """Computes the cross-entropy in three steps: `summarise`, `combine` and `differentiate`.

    They take a few rows at a time, so that there is no fp32 copy of all the logits.
    """

    def summarise(self, logits: Tensor, targets: Tensor, objective: Objective) -> Tensor:
        """[1, 3, rows]: the log-sum-exp of this rank's logits, their sum, and the target's or else zero."""
        parts = []
        for real, columns, held in _chunks(logits, objective, *find_ids(targets, objective.ids)):
            real = widen(real)
            picked = real.gather(1, columns).where(held, 0.0)
            parts.append(torch.stack([real.logsumexp(dim=1), real.sum(dim=1), picked[:, 0]]))
        return torch.cat(parts, dim=1)[None]

    def combine(self, summaries: Tensor, targets: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """Returns each row's log-sum-exp and loss from all ranks' summaries. A negative target costs 0."""
        log_sums, (total, target) = summaries[:, 0].logsumexp(dim=0), summaries[:, 1:].sum(dim=0)
        if objective.label_smoothing:
            target = torch.lerp(target, total / objective.vocabulary, objective.label_smoothing)
        losses = log_sums - target + objective.z_loss * log_sums.square()
        return log_sums, losses.where(targets >= 0, 0.0)

    def differentiate(
        self,
        logits: Tensor,
        targets: Tensor,
        log_sums: Tensor,
        grad: Tensor,
        objective: Objective,
        log_sums_grad: Tensor | None = None,
    ) -> Tensor:
        """Overwrites the logits with their gradient, given that of the losses and, optionally, of `log_sums`.

        A row with a negative target gets zeros, whatever those two hold.
        """
        ids, vocabulary, smoothing, z_loss = objective
        (columns, held), grad = find_ids(targets, ids), grad.where(targets >= 0, 0.0)
        of_softmax = grad * (1 + 2 * z_loss * log_sums)
        if log_sums_grad is not None:
            of_softmax += log_sums_grad.where(targets >= 0, 0.0)
        terms = (
            of_softmax,
            grad * (-smoothing / vocabulary),
            grad * held * (smoothing - 1),
        )
        for real, column, log_sum, of_share, everywhere, at_target in _chunks(
            logits, objective, columns, log_sums, *terms
        ):
            shares = (real - log_sum).exp_()
            real.copy_(torch.addcmul(everywhere, shares, of_share).scatter_add_(1, column, at_target))
        logits[:, len(ids) :] = 0
        return logits


def _chunks(logits: Tensor, objective: Objective, *by_row: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Splits the unpadded logits into chunks of rows, each with its part of `by_row` as columns."""
    width = len(objective.ids)
    rows = max(1, elements_at_once(logits, 4) // width)
    return zip(logits[:, :width].split(rows), *(x[:, None].split(rows) for x in by_row), strict=True)
