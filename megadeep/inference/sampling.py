"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0: greedy
    top_k: int | None = None
    top_p: float = 1.0

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        """The draw is made on the CPU, so that a seed means the same on every device."""
        if not self.temperature:
            return int(logits.argmax())
        ranked, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        shares = ((ranked - ranked[0]).cpu().double() / self.temperature).softmax(dim=0)
        if self.top_p < 1:
            shares = shares[shares.cumsum(dim=0) - shares < self.top_p]
        return int(ids[int(torch.multinomial(shares, 1, generator=generator))])
