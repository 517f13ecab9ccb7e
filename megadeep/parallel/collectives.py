"""The transfers between tensor ranks, each paired with its backward transfer."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that split one layer. The default is one rank, which needs no process group."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    def share(self, count: int) -> range:
        """This rank's part of `count` rows, which need not divide evenly."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def fan_out(self, x: Tensor) -> Tensor:
        """Hand a value that all ranks hold to a split layer: its gradient is the sum over the ranks."""
        return x if self.size == 1 else _FanOut.apply(x, self.process_group)

    def sum(self, partial: Tensor) -> Tensor:
        """The sum over the ranks. It overwrites `partial`."""
        return partial if self.size == 1 else _Sum.apply(partial, self.process_group)

    def max(self, x: Tensor) -> Tensor:
        """The maximum over the ranks, with no gradient."""
        result = x.detach()
        if self.size > 1:
            result = result.clone()
            dist.all_reduce(result, dist.ReduceOp.MAX, self.process_group)
        return result


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # In place: only products read a fanned-out value, so no other node holds this gradient.
        grad = grad.contiguous()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = partial.detach().contiguous()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
