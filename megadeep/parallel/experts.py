"""The all-to-all that takes a mixture's rows to the ranks that hold their experts, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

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
        return Dispatch(Groups(ends)) if self.size == 1 else _AllToAll(self, ends, backend)

    def connect(self, experts: int, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        """Makes each transfer of so many evenly routed rows once, on zeros."""
        if self.size > 1:
            counts = torch.zeros(experts, dtype=torch.int32, device=device)
            for sent in counts, torch.zeros(rows + -rows % self.size, width, dtype=dtype, device=device):
                dist.all_to_all_single(torch.empty_like(sent), sent, group=self.process_group)


class Dispatch:
    """The way of one micro-batch's rows through one mixture. Here they stay on their rank."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups  # of the rows that this rank's experts get

    def to_experts(self, rows: Tensor) -> Arriving:
        return lambda: rows

    def to_tokens(self, rows: Tensor) -> Arriving:
        return lambda: rows


class _AllToAll(Dispatch):
    """NCCL takes its sizes from the host, which waits for them once. The backward pass uses them again."""

    def __init__(self, group: ExpertGroup, ends: Tensor, backend: Backend) -> None:
        self._group, self._backend = group.process_group, backend
        counts = ends.new_empty(2, len(ends))
        torch.diff(ends, prepend=ends.new_zeros(1), out=counts[0])
        dist.all_to_all_single(counts[1], counts[0], group=self._group)
        by_rank = counts.view(2, group.size, -1)
        sent, received = by_rank.tolist()
        self._sent, self._received = list(map(sum, sent)), list(map(sum, received))
        own_ends, self._places = _sorted_by_expert(by_rank[1], sum(self._received))
        super().__init__(Groups(own_ends, list(accumulate(map(sum, zip(*received, strict=True))))))

    def to_experts(self, rows: Tensor) -> Arriving:
        arriving, places = self._start(rows, self._sent, self._received), self._places
        return arriving if places is None else lambda: self._backend.routing.scatter(arriving(), places)

    def to_tokens(self, rows: Tensor) -> Arriving:
        if self._places is not None:
            rows = self._backend.routing.gather(rows, self._places, None, None)
        return self._start(rows, self._received, self._sent)

    def _start(self, rows: Tensor, sent: list[int], received: list[int]) -> Arriving:
        out = self._backend.empty(rows, (sum(received), rows.shape[1]))
        work = dist.all_to_all_single(out, rows, received, sent, self._group, async_op=True)
        return lambda: (work.wait(), out)[1]


def _sorted_by_expert(counts: Tensor, total: int) -> tuple[Tensor, Tensor | None]:
    """Rows arrive sender by sender, with `counts` [senders, experts], and must lie expert by expert.

    Returns the experts' ends, and the place of each arriving row, or None if they are in order already.
    """
    ends = counts.t().flatten().cumsum(0, dtype=torch.int32).view(-1, len(counts)).t()
    if counts.shape[1] == 1:
        return ends[-1].contiguous(), None
    arriving_ends = counts.flatten().cumsum(0, dtype=torch.int32)
    rows = torch.arange(total, dtype=torch.int32, device=counts.device)
    shifts = (ends.flatten() - arriving_ends)[torch.searchsorted(arriving_ends, rows, right=True)]
    return ends[-1].contiguous(), (rows + shifts)[:, None]
