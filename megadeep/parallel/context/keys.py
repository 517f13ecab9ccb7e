"""The `keys` and `window` transports: a rank fetches the keys and values that its queries see.

They are not kept for the backward pass, which fetches them again. It needs no gradient for that, so each
layer's first piece sets out while the layer above is still at work.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.description.context import SplitAttention
from megadeep.ops import compat
from megadeep.ops.attention import Heads, Tile
from megadeep.ops.backends import Backend
from megadeep.parallel.context.group import Arriving, ContextGroup


class AllKeys(NamedTuple):
    """Ranks hold their rows in order, so what they gather needs no copy to sort it."""

    group: ContextGroup

    def fetch(self, held: Tensor) -> Arriving:
        rows = held.new_empty(self.group.size * len(held), held.shape[1])
        work = compat.all_gather(rows, held, self.group.process_group, async_op=True)
        return lambda: (work.wait(), rows)[1]

    def give_back(self, grad: Tensor) -> Arriving:
        held = grad.new_empty(len(grad) // self.group.size, grad.shape[1])
        work = compat.reduce_scatter(held, grad.contiguous(), group=self.group.process_group, async_op=True)
        return lambda: (work.wait(), held)[1]


class WindowOfKeys:
    """A rank's own rows and the window before them, which may reach over several ranks."""

    def __init__(self, group: ContextGroup, rows: int, window: int) -> None:
        def count(holder: int, reader: int) -> int:
            """The reader gets so many of the holder's last rows."""
            return min(rows, max(0, (holder + 1 - reader) * rows + window - 1)) * (holder <= reader)

        self.group, self.rows = group, rows
        self.sent = [count(group.rank, reader) for reader in range(group.size)]
        self.received = [count(holder, group.rank) for holder in range(group.size)]
        self.fetched = range((group.rank + 1) * rows - sum(self.received), (group.rank + 1) * rows)

    def fetch(self, held: Tensor) -> Arriving:
        copies = torch.cat([held[-count:] for count in self.sent if count])
        return self.group.all_to_all(copies, self.sent, self.received)

    def give_back(self, grad: Tensor) -> Arriving:
        arriving = self.group.all_to_all(grad.contiguous(), self.received, self.sent)

        def summed() -> Tensor:
            own, *others = arriving().split([count for count in self.sent if count])
            for terms in others:
                own[-len(terms) :] += terms
            return own

        return summed


class StayingQueries:
    """The queries that a rank computes are its own."""

    def leave(self, held: Tensor) -> Arriving:
        return held.contiguous

    def come_home(self, computed: Tensor) -> Arriving:
        return lambda: computed


class MovingQueries(NamedTuple):
    """The way of the queries to the ranks that compute them. Their results take it in reverse."""

    group: ContextGroup
    sent: list[int]
    received: list[int]
    orders: Tensor  # [4, rows]: the order in which rows leave, that of the tiles, and the inverse of each
    arrive_in_order: bool  # that of the tiles, as the rows of a single document do

    def leave(self, held: Tensor) -> Arriving:
        arriving = self.group.all_to_all(held.index_select(0, self.orders[0]), self.sent, self.received)
        return arriving if self.arrive_in_order else lambda: arriving().index_select(0, self.orders[1])

    def come_home(self, computed: Tensor) -> Arriving:
        leaving = computed.contiguous() if self.arrive_in_order else computed.index_select(0, self.orders[3])
        arriving = self.group.all_to_all(leaving, self.received, self.sent)
        return lambda: arriving().index_select(0, self.orders[2])


class _FirstFetch:
    """That of one attention's backward pass. Another attention may begin it early."""

    def __init__(self, keys: AllKeys | WindowOfKeys, held: Tensor) -> None:
        self._keys, self._held, self._under_way = keys, [held], list[Arriving]()

    def begin(self) -> None:
        if self._held:
            self._under_way.append(self._keys.fetch(self._held.pop()))

    def take(self) -> Arriving | None:
        """None if it has not begun. Either way this lets go of the rows, which autograd will now free."""
        self._held.clear()
        return self._under_way.pop() if self._under_way else None


class Lookahead:
    """Links the attentions of one forward pass, so that each knows whose backward pass follows its own."""

    def __init__(self) -> None:
        self.latest: _FirstFetch | None = None


class KeysRoute(NamedTuple):
    group: ContextGroup
    split: SplitAttention
    queries: StayingQueries | MovingQueries
    keys: AllKeys | WindowOfKeys
    tiles: tuple[Tile, ...]  # in the rows that arrive

    def attend(
        self, qkv: Tensor, heads: Heads, backend: Backend, lookahead: Lookahead | None = None
    ) -> Tensor:
        """This rank's packed rows to its rows of the output."""
        pieces = [Heads(queries, keys, heads.width) for queries, keys in self.split.pieces]
        return _Attention.apply(qkv, self, pieces, backend, lookahead)


class _Attention(torch.autograd.Function):
    """All pieces' transfers start at once, and each piece is computed as it arrives."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        route: KeysRoute,
        pieces: list[Heads],
        backend: Backend,
        lookahead: Lookahead | None,
    ) -> Tensor:
        key_widths = [piece.keys * piece.width for piece in pieces]
        parts = iter(qkv.split([*_query_widths(pieces), *2 * key_widths], dim=1))
        queries, keys, values = (list(islice(parts, len(pieces))) for _ in range(3))
        held, coming = [], []
        for q, k, v in zip(queries, keys, values, strict=True):
            held.append(torch.cat([k, v], dim=1))
            coming.append((route.queries.leave(q), route.keys.fetch(held[-1])))
        saved, returning = [], []
        for number, (heads, (of_queries, of_keys)) in enumerate(zip(pieces, coming, strict=True)):
            # The few queries of one piece would leave most of a GPU idle. The default stream allocates
            # nothing until the lanes have joined it, so it cannot reuse memory that they still read.
            with route.group.on_lane(number, qkv.device):
                q, kv, outputs = of_queries(), of_keys(), []
                saved.append(q)
                for tile in route.tiles:
                    out, kept = backend.attention_forward(q[tile.queries], kv[tile.keys], heads, tile.pattern)
                    outputs.append(out)
                    saved += kept
                returning.append(route.queries.come_home(_joined(outputs)))
        route.group.join_lanes()
        ctx.call = route, pieces, backend, len(kept)
        ctx.own_fetch = ctx.next_fetch = None
        if lookahead is not None:
            ctx.own_fetch, ctx.next_fetch = _FirstFetch(route.keys, held[0]), lookahead.latest
            lookahead.latest = ctx.own_fetch
        ctx.save_for_backward(*held, *saved)
        return torch.cat([arriving() for arriving in returning], dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (route, pieces, backend, kept_each), saved = ctx.call, iter(ctx.saved_tensors)
        coming, begun = deque[tuple[Arriving, Arriving]](), ctx.own_fetch and ctx.own_fetch.take()
        for upstream, held in zip(grad.split(_query_widths(pieces), dim=1), saved, strict=False):
            coming.append((route.queries.leave(upstream), begun or route.keys.fetch(held)))
            begun = None
        returning = []
        for heads in pieces:
            upstream, kv = (arriving() for arriving in coming.popleft())
            q, kept = next(saved), [list(islice(saved, kept_each)) for _ in route.tiles]
            of_tiles = (
                backend.attention_backward(upstream[rows], q[rows], kv[keys], results, heads, pattern)
                for (rows, keys, pattern), results in zip(route.tiles[::-1], kept[::-1], strict=True)
            )
            of_q, of_k, of_v = _summed(of_tiles, route.tiles[::-1], len(kv))
            returning.append((route.queries.come_home(of_q), *map(route.keys.give_back, (of_k, of_v))))
        if ctx.next_fetch:
            ctx.next_fetch.begin()
        by_role = zip(*returning, strict=True)
        return torch.cat([arriving() for role in by_role for arriving in role], dim=1), *[None] * 4


def _query_widths(pieces: list[Heads]) -> list[int]:
    return [piece.queries * piece.width for piece in pieces]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]


def _summed(
    gradients: Iterator[tuple[Tensor, ...]], tiles: tuple[Tile, ...], keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of all queries, keys and values, from those of the tiles, last tile first."""
    of_queries: list[Tensor] = []
    sums: list[Tensor] = []
    for tile, (of_q, *terms) in zip(tiles, gradients, strict=True):
        of_queries.insert(0, of_q)
        if not sums and len(terms[0]) == keys and len(tiles) <= 2:
            sums = terms
            continue
        sums = sums or [term.new_zeros(keys, term.shape[1], dtype=torch.float32) for term in terms]
        for total, term in zip(sums, terms, strict=True):
            total[tile.keys].add_(term)
    return _joined(of_queries), sums[0].to(of_q.dtype), sums[1].to(of_q.dtype)
