"""The `heads` transport: an all-to-all turns a rank's tokens of all heads into all tokens of its heads.

Each rank then runs the unsplit attention, so the work is even under any mask.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.description.context import SplitAttention
from megadeep.ops.attention import Heads, Pattern
from megadeep.ops.backends import Backend
from megadeep.parallel.context.group import Arriving, ContextGroup


class HeadsRoute(NamedTuple):
    group: ContextGroup
    split: SplitAttention
    pattern: Pattern  # of the whole micro-batch
    tokens: int

    def attend(self, qkv: Tensor, heads: Heads, backend: Backend, lookahead: object = None) -> Tensor:
        """This rank's packed rows to its rows of the output.

        Autograd takes the steps in the opposite order, so the backward pass overlaps its transfers too.
        All of those carry gradients, so none can begin early by a `lookahead`.
        """
        group, pieces, width = self.group, self.split.pieces, heads.width
        q, kv = qkv.split([heads.queries * width, 2 * heads.keys * width], dim=1)
        kv = kv.view(len(kv), 2, heads.keys, 1, width).expand(-1, -1, -1, self.split.key_copies, -1)
        # Both are now [ranks, rows, ..., a rank's heads × width].
        q = q.view(len(q), group.size, -1).transpose(0, 1)
        kv = kv.reshape(len(kv), 2, group.size, -1).permute(2, 0, 1, 3)
        queries = q.split([count * width for count, _ in pieces], dim=2)
        keys = kv.split([count * width for _, count in pieces if count], dim=3)
        coming = [
            (_Transfer(group, queries[piece]), _Transfer(group, keys[piece]) if count else None)
            for piece, (_, count) in enumerate(pieces)
        ]
        returning = []
        for (count, key_count), (of_queries, of_keys) in zip(pieces, coming, strict=True):
            q, kv = self._whole(of_queries), kv if of_keys is None else self._whole(of_keys)
            out = backend.attention(q, kv, Heads(count, key_count or 1, width), self.pattern)
            if padding := group.size * len(qkv) - self.tokens:
                out = F.pad(out, (0, 0, 0, padding))
            returning.append(_Transfer(group, out.unflatten(0, (group.size, -1))))
        return torch.cat([each.end().transpose(0, 1) for each in returning], dim=2).flatten(1)

    def _whole(self, transfer: "_Transfer") -> Tensor:
        rows = transfer.end().flatten(0, 1).flatten(1)
        return rows if len(rows) == self.tokens else rows[: self.tokens]


class _Transfer:
    """An all-to-all of [ranks, ...] under autograd, which begins when it is made. It is its own transpose."""

    def __init__(self, group: ContextGroup, parts: Tensor) -> None:
        self._way = _Way(group)
        self._handle = _Begin.apply(parts, self._way)

    def end(self) -> Tensor:
        return _End.apply(self._handle, self._way)


class _Way:
    """Holds a transfer between its two nodes of the autograd graph."""

    def __init__(self, group: ContextGroup) -> None:
        self._group = group
        self._under_way: list[Arriving] = []

    def begin(self, parts: Tensor) -> Tensor:
        """Returns an empty tensor, which only links the nodes."""
        self._under_way.append(self._group.all_to_all(parts.contiguous()))
        return parts.new_empty(0)

    def end(self) -> Tensor:
        return self._under_way.pop()()


class _Begin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, way: _Way) -> Tensor:
        ctx.way = way
        return way.begin(parts)

    @staticmethod
    def backward(ctx: Any, handle: Tensor) -> tuple[Tensor, None]:
        return ctx.way.end(), None


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, way: _Way) -> Tensor:
        ctx.way = way
        return way.end()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.way.begin(grad), None
