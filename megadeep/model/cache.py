"""What a decoder keeps between the steps of generating a batch of sequences."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Cache:
    """The first pass takes the whole prompts, and each later one a single new token of each."""

    def __init__(self, capacity: int, batch: int = 1, padding: Tensor | None = None) -> None:
        """`padding`, [batch, 1], counts the tokens that fill up each sequence on its left."""
        self.capacity, self.length, self.batch, self.padding = capacity, 0, batch, padding
        self._kept: dict[Hashable, Tensor] = {}

    def once(self, owner: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if owner not in self._kept:
            self._kept[owner] = compute()
        return self._kept[owner]

    def extended(self, owner: Hashable, new_rows: Tensor, window: int | None = None) -> Tensor:
        """The rows of all tokens so far, sequence by sequence, but for those that have left the window."""
        new = new_rows.unflatten(0, (self.batch, -1))
        if window and window < self.capacity:
            rows = torch.cat([self._kept[owner], new], dim=1) if self.length else new.contiguous()
            kept = rows[:, max(0, rows.shape[1] + 1 - window) :]
            self._kept[owner] = kept if self.length else kept.clone()  # A view would hold the whole prompt.
            return rows.flatten(0, 1)
        kept = self.once(owner, lambda: new.new_empty(self.batch, self.capacity, new.shape[2]))
        kept = kept[:, : self.length + new.shape[1]]
        kept[:, self.length :] = new
        return kept.contiguous().flatten(0, 1)
