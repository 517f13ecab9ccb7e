"""What a cross-entropy needs of each row of logits, without an fp32 copy of them all."""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops.chunks import elements_at_once
from megadeep.ops.norm import widen


def summarise_plain(logits: Tensor, width: int, picks: Tensor) -> Tensor:
    """[3, rows]: the log-sum-exp of the first `width` columns, their sum, and the picked one."""
    real = widen(logits[:, :width])
    return torch.stack([real.logsumexp(dim=1), real.sum(dim=1), real.gather(1, picks[:, None])[:, 0]])


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, width: int, picks: Tensor) -> Tensor:
        rows = max(1, elements_at_once(logits, 4) // width)
        chunks = zip(logits.split(rows), picks.split(rows), strict=True)
        summary = torch.cat([summarise_plain(chunk, width, picked) for chunk, picked in chunks], dim=1)
        ctx.save_for_backward(logits, picks, summary)
        ctx.sizes = rows, width
        return summary

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (logits, picks, summary), (rows, width) = ctx.saved_tensors, ctx.sizes
        logits = logits.detach()
        by_row = [logits, *(values[:, None] for values in (picks, summary[0], *grad))]
        for chunk, picked, log_sum, of_log_sum, of_sum, of_pick in zip(
            *(x.split(rows) for x in by_row), strict=True
        ):
            shares = (chunk[:, :width] - log_sum).exp_()
            chunk[:, :width] = torch.addcmul(of_sum, shares, of_log_sum).scatter_add_(1, picked, of_pick)
        logits[:, width:] = 0
        return logits, None, None


def summarise(logits: Tensor, width: int, picks: Tensor) -> Tensor:
    """`summarise_plain`, a few rows at a time. Backward overwrites the logits with their gradient."""
    return _InChunks.apply(logits, width, picks)
