"""The transfers between tensor ranks, each paired with its backward transfer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.ops import compat
from megadeep.ops.backends import Backend
from megadeep.ops.backends.autograd import AUTOGRAD


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that split one layer. The default is one rank, which needs no process group.

    Between the split layers every rank holds all tokens' rows or, with `sequence`, its share of them.
    """

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    sequence: bool = False

    @property
    def with_all_rows(self) -> "TensorGroup":
        return replace(self, sequence=False)

    def share(self, count: int) -> range:
        """This rank's part of `count` rows, which need not divide evenly."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def held(self, rows: Tensor) -> Tensor:
        """Returns the rows of the tokens that this rank holds: all, unless it is sequence-parallel."""
        return rows.chunk(self.size)[self.rank] if self.sequence else rows

    def fan_out(self, x: Tensor) -> Tensor:
        """Hand the stream to a split layer: its gradient is the sum over the ranks."""
        return x if self.size == 1 else _FanOut.apply(x, self)

    def sum(self, partial: Tensor) -> Tensor:
        """All-reduce or, with `sequence`, reduce-scatter. It overwrites `partial`."""
        return partial if self.size == 1 else _Sum.apply(partial, self)

    def from_all(self, own: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first axis, outside autograd."""
        return own if self.size == 1 else replace(self, sequence=True).gather(own)

    def gather(self, held: Tensor, backend: Backend = AUTOGRAD, pending: list[Any] | None = None) -> Tensor:
        """All-gathers the rows, outside autograd. With `pending`, it only starts, and appends its handle."""
        if not self.sequence:
            return held
        rows = backend.empty(held, (self.size * held.shape[0], *held.shape[1:]))
        work = compat.all_gather(rows, held.contiguous(), self.process_group, async_op=pending is not None)
        if pending is not None:
            pending.append(work)
        return rows

    def reduce(
        self, partial: Tensor, backend: Backend = AUTOGRAD, pending: list[Any] | None = None
    ) -> Tensor:
        """The held rows of the sum, outside autograd. It may overwrite `partial`."""
        if self.size == 1:
            return partial
        total = partial = partial.contiguous()
        if not self.sequence:
            work = dist.all_reduce(total, group=self.process_group, async_op=pending is not None)
        elif pending is None:
            return backend.reduce_scatter(partial, self.process_group, self.rank, self.size)
        else:
            total = backend.empty(partial, (partial.shape[0] // self.size, *partial.shape[1:]))
            work = compat.reduce_scatter(total, partial, group=self.process_group, async_op=True)
        if pending is not None:
            pending.append(work)
        return total

    def connect(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        """Makes each transfer of a micro-batch of so many rows once, on zeros. `dtype` is the GEMMs'."""
        if self.size > 1:
            for each in dict.fromkeys((dtype, torch.float32)):
                self.gather(self.reduce(torch.zeros(rows, width, dtype=each, device=device)))
            self.from_all(torch.zeros(1, 3, rows, device=device))  # the cross-entropy's summaries


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.gather(x.view_as(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Only GEMMs read a fanned-out value, so no other node holds this gradient. A compiler cannot know.
        return ctx.group.reduce(grad.clone() if torch.compiler.is_compiling() else grad), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return group.reduce(partial.clone() if torch.compiler.is_compiling() else partial.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.gather(grad), None
