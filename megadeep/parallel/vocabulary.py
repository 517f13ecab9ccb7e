"""A token table split over tensor ranks by vocabulary, and the cross-entropy of its split logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import Shard, ShardedModule, Treatment

_ROW_ALIGNMENT = 64  # tensor cores are several times slower on odd sizes; the extra rows stay zero


class VocabularyTable(ShardedModule):
    """An embedding, a head, or both when they are tied."""

    weight: Tensor

    def __init__(
        self, name: str, shape: tuple[int, int], std: float, treatment: Treatment, group: TensorGroup
    ) -> None:
        super().__init__()
        size, hidden = shape
        self.size, self.ids, self.group = size, group.share(size), group
        rows = len(self.ids) + -len(self.ids) % _ROW_ALIGNMENT
        shard = Shard.rows(name, shape, self.ids, std)
        self.declare("weight", (rows, hidden), treatment, shard)

    def embed(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            return F.embedding(tokens, self.weight)
        rows, held = self._find(tokens)
        return self.group.sum(F.embedding(rows, self.weight) * held.unsqueeze(-1))

    def logits(self, x: Tensor) -> Tensor:
        """This rank's share of the logits, in fp32."""
        padded = F.linear(self.group.fan_out(x), self.weight.to(x.dtype))
        return padded[..., : len(self.ids)].to(torch.promote_types(x.dtype, torch.float32))

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> Tensor:
        """Each token's loss, or 0 where its target is negative. Three numbers a token cross the ranks."""
        rows, held = self._find(targets)
        local_log_sum = logits.logsumexp(dim=-1)
        shift = self.group.max(local_log_sum)
        target_logit = logits.gather(-1, rows.unsqueeze(-1)).squeeze(-1) * held
        if label_smoothing:
            target_logit = torch.lerp(target_logit, logits.sum(dim=-1) / self.size, label_smoothing)
        exp_sum, target_logit = self.group.sum(torch.stack([(local_log_sum - shift).exp(), target_logit]))
        log_sum = exp_sum.log() + shift
        loss = log_sum - target_logit
        if z_loss:
            loss = loss + z_loss * log_sum.square()
        return loss.where(targets >= 0, 0.0)

    def _find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank (0 where another rank holds it), and whether it is held here."""
        held = (ids >= self.ids.start) & (ids < self.ids.stop)
        return (ids - self.ids.start) * held, held
