"""Which rank computes which queries when the keys are fetched. The host works it out, from the documents.

A causal query's work grows with its place in its document. So each document is cut into two chunks for each
rank, and a rank takes one from the front and its mirror image from the back. Every rank then has the same
number of queries, and nearly the same number of scores, however the documents lie.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megadeep.description.context import SplitAttention
from megadeep.ops.attention import Pattern, Tile, additive, within_spans
from megadeep.ops.compat import MOST_SEQUENCES, Offsets
from megadeep.parallel.context.group import ContextGroup
from megadeep.parallel.context.keys import AllKeys, KeysRoute, MovingQueries, StayingQueries, WindowOfKeys

_QUERIES_OF_A_MASK = 1024
_MOST_DOCUMENTS_OF_A_TILE = (MOST_SEQUENCES - 1) // 2  # `_offsets` makes two sequences of each, and one more


class Sight(NamedTuple):
    """What the queries of all ranks see, on the host. A sequence is at least one document, as is padding."""

    bounds: Tensor  # each document's first row, and then the number of rows
    causal: bool
    window: int | None
    seen: Tensor | None = None  # [rows]: false for a key that is hidden from all queries
    sees_itself: bool = False  # even if it is hidden


class Form(NamedTuple):
    """The kind of `Pattern` that the attention kernel takes."""

    field: Literal["offsets", "spans", "mask"]
    dtype: torch.dtype
    device: torch.device


def keys_route(group: ContextGroup, split: SplitAttention, sight: Sight, form: Form) -> KeysRoute:
    rank, ranks, rows, bounds = group.rank, group.size, split.rows, sight.bounds
    keys: AllKeys | WindowOfKeys = AllKeys(group)
    fetched = range(ranks * rows)
    if split.transport == "window":
        assert split.window is not None
        keys = WindowOfKeys(group, rows, split.window)
        fetched = keys.fetched
    queries: StayingQueries | MovingQueries = StayingQueries()
    # Without documents, an encoder's queries all have the same work.
    if split.transport == "window" or not (sight.causal or sight.sees_itself):
        own = bounds.clamp(rank * rows, (rank + 1) * rows)
        runs = [(own[:-1], own[1:])]
    else:
        cuts = chunk_bounds(bounds, 2 * ranks)
        runs = [(cuts[:, chunk], cuts[:, chunk + 1]) for chunk in (rank, 2 * ranks - 1 - rank)]
        queries = _moving(group, rows, cuts, torch.cat([_rows_of(*run) for run in runs]), form.device)
    tiles: list[Tile] = []
    for number, (starts, stops) in enumerate(runs, 1):
        first = tiles[-1].queries.stop if tiles else 0
        tiles += _tiles(starts, stops, first, fetched, number == len(runs), sight, form)
    return KeysRoute(group, split, queries, keys, tuple(tiles))


def chunk_bounds(bounds: Tensor, chunks: int) -> Tensor:
    """[documents, chunks + 1]: the rows at which each document is cut.

    A chunk gets as many of a document's rows as dealing out all rows in turn would give it. So the chunks of
    one document differ by at most one row, and over all documents they come out equal.
    """
    earlier = torch.arange(chunks + 1)
    dealt = bounds[:, None] // chunks * earlier + (bounds[:, None] % chunks).minimum(earlier)
    return bounds[:-1, None] + dealt.diff(dim=0)


def _rows_of(starts: Tensor, stops: Tensor) -> Tensor:
    counts = stops - starts
    return torch.arange(int(counts.sum())) + (stops - counts.cumsum(0)).repeat_interleave(counts)


def _moving(
    group: ContextGroup, rows: int, cuts: Tensor, computed: Tensor, device: torch.device
) -> MovingQueries:
    """`computed` are the rows whose queries this rank computes. They arrive in ascending order."""
    held, ranks = torch.arange(group.rank * rows, (group.rank + 1) * rows), group.size
    chunks = torch.searchsorted(cuts[:, 1:].flatten(), held, right=True) % (2 * ranks)
    takers = chunks.minimum(2 * ranks - 1 - chunks)
    leaving, arriving = takers.argsort(stable=True), computed.argsort()
    orders = torch.stack([leaving, arriving.argsort(), leaving.argsort(), arriving])
    sent, received = (each.bincount(minlength=ranks).tolist() for each in (takers, computed // rows))
    return MovingQueries(group, sent, received, _on(device, orders), bool((computed.diff() > 0).all()))


def _tiles(
    starts: Tensor, stops: Tensor, first: int, fetched: range, is_last: bool, sight: Sight, form: Form
) -> list[Tile]:
    """The tiles for one run of queries from each document. They are the rank's queries from `first` on."""
    used = stops > starts
    starts, stops, opens, ends = starts[used], stops[used], sight.bounds[:-1][used], sight.bounds[1:][used]
    places, counts = _rows_of(starts, stops), stops - starts
    firsts = opens.repeat_interleave(counts).maximum(places + 1 - (sight.window or fetched.stop))
    spans = torch.stack([firsts, places + 1 if sight.causal else ends.repeat_interleave(counts)], dim=1)
    spans -= fetched.start
    if form.field == "mask":
        sizes = range(0, len(spans), _QUERIES_OF_A_MASK)
        parts = zip(sizes, spans.split(sizes.step), places.split(sizes.step), strict=True)
        return [_masked(first + start, own, at, sight, form) for start, own, at in parts]
    tiles = []
    for own_counts in counts.split(_MOST_DOCUMENTS_OF_A_TILE):
        own, spans = spans.tensor_split([int(own_counts.sum())])
        # The last tile takes all keys, so that its gradients are the buffers to which the others are added.
        takes_all = is_last and not len(spans)
        keys = slice(0, len(fetched)) if takes_all else slice(int(own[0, 0]), int(own[-1, 1]))
        own -= keys.start
        if form.field == "spans":
            pattern = Pattern(1, None, False, spans=own.int()[None])
        else:
            pattern = Pattern(
                1, None, sight.causal, _offsets(own, own_counts, keys, sight.window, form.device)
            )
        tiles.append(Tile(slice(first, first + len(own)), keys, pattern))
        first += len(own)
    return tiles


def _masked(first: int, spans: Tensor, places: Tensor, sight: Sight, form: Form) -> Tile:
    keys = slice(int(spans[0, 0]), int(spans[-1, 1]))
    visible = within_spans(_on(form.device, spans), keys)
    if sight.seen is not None:  # Only an encoder hides keys, and it has fetched them all.
        visible &= _on(form.device, sight.seen[keys])
        if sight.sees_itself:
            visible |= within_spans(_on(form.device, torch.stack([places, places + 1], dim=1)), keys)
    pattern = Pattern(1, additive(visible[None, None], form.dtype), causal=False)
    return Tile(slice(first, first + len(spans)), keys, pattern)


def _offsets(spans: Tensor, counts: Tensor, keys: slice, window: int | None, device: torch.device) -> Offsets:
    """The keys that no run sees make sequences without queries, whose gradients the kernel zeroes."""
    query_ends = counts.cumsum(0)
    of_runs = torch.stack([spans[query_ends - counts, 0], spans[query_ends - 1, 1]], dim=1).flatten()
    zero = counts.new_zeros(1)
    of_keys = torch.cat([zero, of_runs, zero + keys.stop - keys.start])
    of_queries = torch.cat([zero, query_ends]).repeat_interleave(2)
    # Told of a single query, FlashAttention takes every sequence to have one.
    most = max(2, int(counts.max())), int(of_keys.diff().max())
    of_queries, of_keys = _on(device, torch.stack([of_queries, of_keys]).int())
    return Offsets(of_queries, of_keys, *most, window)


def _on(device: torch.device, values: Tensor) -> Tensor:
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
