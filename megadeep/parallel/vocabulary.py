"""A token table split over tensor ranks by vocabulary, and the cross-entropy of its split logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.description.ends import head_chunks
from megadeep.description.tensors import TensorSpec, padded_rows
from megadeep.ops.backends import Backend
from megadeep.ops.cross_entropy import CrossEntropy, Objective, find_ids
from megadeep.ops.norm import widen
from megadeep.parallel.accumulating import LinearOperands, column_parallel
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import Shard, ShardedModule


class VocabularyTable(ShardedModule):
    """An embedding, a head, or both when they are tied."""

    weight: Tensor

    def __init__(self, table: TensorSpec, group: TensorGroup, backend: Backend) -> None:
        super().__init__()
        (size, hidden), self.is_frozen = table.shape, not table.trains
        self.size, self.ids, self.group, self.backend = size, group.share(size), group, backend
        self._width, self._sequence_ranks = hidden, group.size if group.sequence else 1
        self.declare("weight", (padded_rows(len(self.ids)), hidden), Shard.of(table, group.rank, group.size))

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] to [held tokens, hidden]."""
        if self.group.size == 1:
            x = self._look_up(tokens)
        else:
            rows, held = find_ids(tokens, self.ids)
            x = self.group.sum(self._look_up(rows) * held.unsqueeze(-1))
        # Autograd does not see the fused layers' parameters, so it runs their backward passes only for x.
        return x.requires_grad_() if self.is_frozen and torch.is_grad_enabled() else x

    def logits(self, x: Tensor) -> Tensor:
        """This rank's share of the logits, in fp32."""
        return widen(self._padded_logits(x)[:, : len(self.ids)])

    def chunks(self, x: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Cuts the head's input, [held tokens, width], and the targets of all tokens into chunks."""
        sizes = self._chunk_rows(len(x), x.is_cuda)
        if len(sizes) == 1:
            return [(x, targets)]
        of_ranks = targets.view(self._sequence_ranks, -1).split(sizes, dim=1)
        return [(rows, wanted.flatten()) for rows, wanted in zip(x.split(sizes), of_ranks, strict=True)]

    def connect(self, tokens: int, dtype: torch.dtype) -> None:
        """Makes the transfers of the head's chunks once, as `TensorGroup.connect` does a micro-batch's."""
        for rows in set(self._chunk_rows(held := tokens // self._sequence_ranks, True)) - {held}:
            self.group.connect(rows * self._sequence_ranks, self._width, dtype, self.backend.device)

    def likeliest(self, x: Tensor) -> Tensor:
        """Each token's likeliest id in the whole vocabulary, [tokens]. A tie goes to the lowest id."""
        return self._joined([self._likeliest(rows) for rows in x.split(self._chunk_rows(len(x), x.is_cuda))])

    def _likeliest(self, x: Tensor) -> Tensor:
        best, columns = self.logits(x).max(dim=1)
        # It has the shape of the cross-entropy's summaries, so NCCL needs no new buffers for it.
        own = torch.stack([best, columns.to(best.dtype), torch.full_like(best, self.ids.start)])
        best, columns, starts = self.group.from_all(own[None]).unbind(dim=1)
        return (starts.long() + columns.long()).gather(0, best.argmax(dim=0, keepdim=True))[0]

    def cross_entropy(
        self, x: Tensor, targets: Tensor, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> Tensor:
        """Each token's loss, or 0 where its target is negative. Three numbers a token cross the ranks."""
        chunks = self.chunks(x, targets)
        return self._joined(
            [self.cross_entropy_and_log_z(*each, label_smoothing, z_loss)[0] for each in chunks]
        )

    def cross_entropy_and_log_z(
        self, x: Tensor, targets: Tensor, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """For one chunk, and with each token's log-sum-exp. A negative target gives logits no gradient."""
        objective = Objective(self.ids, self.size, label_smoothing, z_loss)
        logits, targets = self._padded_logits(x), targets.long().contiguous()
        return _CrossEntropy.apply(logits, targets, objective, self.backend.cross_entropy, self.group)

    def _chunk_rows(self, held: int, on_gpu: bool) -> list[int]:
        """The held rows in each chunk. All tensor ranks go by the largest share of the ids, and so agree."""
        ranks, columns = self._sequence_ranks, padded_rows(-(-self.size // self.group.size))
        return [tokens // ranks for tokens in head_chunks(held * ranks, columns, ranks, on_gpu)]

    def _joined(self, of_chunks: list[Tensor]) -> Tensor:
        if len(of_chunks) == 1:
            return of_chunks[0]
        return torch.cat([each.view(self._sequence_ranks, -1) for each in of_chunks], dim=1).flatten()

    def _look_up(self, rows: Tensor) -> Tensor:
        if self.backend.fuses_accumulation():
            return _LookUp.apply(self.weight, rows)
        return F.embedding(rows, self.weight)

    def _padded_logits(self, x: Tensor) -> Tensor:
        """This rank's logits in the GEMMs' dtype, with a column for each row of the padded table."""
        if self.backend.fuses_accumulation():
            return column_parallel(
                x, LinearOperands(self.weight, None, self.group, self.backend, self.backend.pytorch_gemms)
            )
        return F.linear(self.group.fan_out(x), self.weight.to(x.dtype))


class _LookUp(torch.autograd.Function):
    """Adds to the rows of `main_grad` that were read. Autograd would fill and add a whole table each time."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table = table
        ctx.save_for_backward(rows)
        return F.embedding(rows, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.table.main_grad.index_add_(0, *ctx.saved_tensors, grad)
        return None, None


class _CrossEntropy(torch.autograd.Function):
    """The cross-entropy and log-sum-exp of split logits. Backward overwrites those with their gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        objective: Objective,
        steps: CrossEntropy,
        group: TensorGroup,
    ) -> tuple[Tensor, Tensor]:
        summaries = group.from_all(steps.summarise(logits, targets, objective))
        log_sums, losses = steps.combine(summaries, targets, objective)
        ctx.save_for_backward(logits, targets, log_sums)
        ctx.set_materialize_grads(False)
        ctx.call = steps, objective
        return losses, log_sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_log_sums: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, targets, log_sums), (steps, objective) = ctx.saved_tensors, ctx.call
        grad = torch.zeros_like(log_sums) if grad is None else grad
        found = steps.differentiate(logits.detach(), targets, log_sums.detach(), grad, objective, of_log_sums)
        return found, None, None, None, None
