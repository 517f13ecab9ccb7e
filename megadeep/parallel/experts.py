"""The all-to-all that takes a mixture's rows to the ranks that hold their experts, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.ops.backends import Backend
from megadeep.ops.experts.grouped import Groups

Arriving = Callable[[], Tensor]  # ends a transfer; on a GPU it holds the stream, not the host


@dataclass(frozen=True)
class ExpertGroup:
    """The data ranks that split each mixture's experts. The default is one rank, which holds them all."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    def share(self, count: int) -> range:
        """The numbers of this rank's experts."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def dispatch(self, ends: Tensor, backend: Backend) -> "Dispatch":
        """Plans the way of rows that are sorted by expert. It is collective."""
        return Dispatch(ends) if self.size == 1 else _AllToAll(self, ends, backend)

    def connect(self, experts: int, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        """Makes each transfer of so many evenly routed rows once, on zeros."""
        if self.size > 1:
            counts = torch.zeros(experts, dtype=torch.int32, device=device)
            for sent in counts, torch.zeros(rows + -rows % self.size, width, dtype=dtype, device=device):
                dist.all_to_all_single(torch.empty_like(sent), sent, group=self.process_group)


class Dispatch:
    """The way of one micro-batch's rows through one mixture. Here they stay on their rank."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends

    @cached_property
    def groups(self) -> Groups:
        """Of the rows that this rank's experts get."""
        return Groups(self._ends)

    def to_experts(self, rows: Tensor) -> Arriving:
        return lambda: rows

    def to_tokens(self, rows: Tensor) -> Arriving:
        return lambda: rows


class _AllToAll(Dispatch):
    """NCCL takes its sizes from the host, which waits for them once. The backward pass uses them again.

    The GPU is idle from the end of that wait until the next launch. So the wait comes as late as it can, and
    the all-to-all right after it, and whatever else needs the sizes is launched while the rows travel.
    """

    def __init__(self, group: ExpertGroup, ends: Tensor, backend: Backend) -> None:
        self._group, self._backend = group.process_group, backend
        counts = ends.new_empty(2, len(ends))
        torch.diff(ends, prepend=ends.new_zeros(1), out=counts[0])
        dist.all_to_all_single(counts[1], counts[0], group=self._group)
        self._counts = counts.view(2, group.size, -1)  # sent and received, by rank and by its expert
        # Rows arrive in runs, sender by sender, and must lie expert by expert.
        received = self._counts[1]
        sorted_ends = received.t().flatten().cumsum(0, dtype=torch.int32).view(-1, group.size).t()
        super().__init__(sorted_ends[-1].contiguous())
        self._run_ends = received.flatten().cumsum(0, dtype=torch.int32)
        self._shifts = (sorted_ends - self._run_ends.view_as(received)).flatten()

    @cached_property
    def groups(self) -> Groups:
        return Groups(self._ends, self._sizes.ends)

    def to_experts(self, rows: Tensor) -> Arriving:
        arriving = self._start(rows, self._sizes.sent, self._sizes.received)

        def sorted_rows() -> Tensor:
            places = self._places
            return arriving() if places is None else self._backend.routing.scatter(arriving(), places)

        return sorted_rows

    def to_tokens(self, rows: Tensor) -> Arriving:
        if self._places is not None:
            rows = self._backend.routing.gather(rows, self._places, None, None)
        return self._start(rows, self._sizes.received, self._sizes.sent)

    @cached_property
    def _sizes(self) -> "_Sizes":
        sent, received = self._counts.tolist()
        ends = accumulate(map(sum, zip(*received, strict=True)))
        return _Sizes(list(map(sum, sent)), list(map(sum, received)), list(ends))

    @cached_property
    def _places(self) -> Tensor | None:
        """The place of each arriving row, or None if they are in order already."""
        if len(self._ends) == 1:
            return None
        rows = torch.arange(self._sizes.ends[-1], dtype=torch.int32, device=self._ends.device)
        return rows.add_(self._shifts[torch.searchsorted(self._run_ends, rows, right=True)])[:, None]

    def _start(self, rows: Tensor, sent: list[int], received: list[int]) -> Arriving:
        out = self._backend.empty(rows, (sum(received), rows.shape[1]))
        work = dist.all_to_all_single(out, rows, received, sent, self._group, async_op=True)
        return lambda: (work.wait(), out)[1]


class _Sizes(NamedTuple):
    """Numbers of rows, on the host."""

    sent: list[int]  # by rank, as is the next
    received: list[int]
    ends: list[int]  # of this rank's experts
