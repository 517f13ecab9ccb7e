"""What a decoder keeps between the steps of generating one sequence."""

from collections.abc import Callable, Hashable

from torch import Tensor


class Cache:
    """The first pass takes the whole prompt, and each later one a single new token."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0  # in tokens
        self._kept: dict[Hashable, Tensor] = {}

    def once(self, owner: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if owner not in self._kept:
            self._kept[owner] = compute()
        return self._kept[owner]

    def extended(self, owner: Hashable, new_rows: Tensor) -> Tensor:
        """The rows of all tokens so far."""
        rows = self.once(owner, lambda: new_rows.new_empty(self.capacity, new_rows.shape[1]))
        rows = rows[: self.length + len(new_rows)]
        rows[self.length :] = new_rows
        return rows
