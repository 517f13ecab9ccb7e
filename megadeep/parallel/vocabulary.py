"""A token table split over tensor ranks by vocabulary, and the cross-entropy of its split logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.ops.backends import Backend
from megadeep.ops.cross_entropy import summarise
from megadeep.ops.norm import widen
from megadeep.parallel.accumulating import LinearOperands, column_parallel
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.layout import padded_rows
from megadeep.parallel.shard import ParameterGroup, Shard, ShardedModule


class VocabularyTable(ShardedModule):
    """An embedding, a head, or both when they are tied."""

    weight: Tensor

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        std: float,
        parameter_group: ParameterGroup,
        group: TensorGroup,
        backend: Backend,
    ) -> None:
        super().__init__()
        size, hidden = shape
        self.size, self.ids, self.group, self.backend = size, group.share(size), group, backend
        rows = padded_rows(len(self.ids))
        shard = Shard.rows(name, shape, self.ids, std)
        self.declare("weight", (rows, hidden), parameter_group, shard)

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] to [held tokens, hidden]."""
        if self.group.size == 1:
            return F.embedding(tokens, self.weight)
        rows, held = self._find(tokens)
        return self.group.sum(F.embedding(rows, self.weight) * held.unsqueeze(-1))

    def logits(self, x: Tensor) -> Tensor:
        """This rank's share of the logits, in fp32."""
        return widen(self._padded_logits(x)[:, : len(self.ids)])

    def cross_entropy(
        self, x: Tensor, targets: Tensor, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> Tensor:
        """Each token's loss, or 0 where its target is negative. Three numbers a token cross the ranks."""
        (rows, held), group = self._find(targets), self.group.with_all_rows
        local_log_sum, total, picked = summarise(self._padded_logits(x), len(self.ids), rows)
        shift, target_logit = group.max(local_log_sum), picked * held
        if label_smoothing:
            target_logit = torch.lerp(target_logit, total / self.size, label_smoothing)
        exp_sum, target_logit = group.sum(torch.stack([(local_log_sum - shift).exp(), target_logit]))
        log_sum = exp_sum.log() + shift
        loss = log_sum - target_logit
        if z_loss:
            loss = loss + z_loss * log_sum.square()
        return loss.where(targets >= 0, 0.0)

    def _padded_logits(self, x: Tensor) -> Tensor:
        if self.backend.fuses_accumulation():
            return column_parallel(
                x, LinearOperands(self.weight, None, self.group, self.backend, self.backend.pytorch_gemms)
            )
        return F.linear(self.group.fan_out(x), self.weight.to(x.dtype))

    def _find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank (0 where another rank holds it), and whether it is held here."""
        held = (ids >= self.ids.start) & (ids < self.ids.stop)
        return (ids - self.ids.start) * held, held
