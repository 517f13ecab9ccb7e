"""What attention launches, sends and holds on the busiest context rank, in the order of parallel/context/."""

from typing import NamedTuple

from megadeep.description import kernels
from megadeep.description.context import SplitAttention
from megadeep.description.kernels import moving
from megadeep.description.sublayer import scores_in
from megadeep.description.work import Arrival, Exchange, Passes, Work, Workload


class Scores(NamedTuple):
    """Which pairs of a query and a key a self-attention's kernel computes."""

    causal: bool
    window: int | None
    document_length: int | None  # a typical one, if the kernel skips the pairs between documents

    def of(self, load: Workload) -> float:
        """For one head, in the whole micro-batch."""
        length = self.document_length or load.seq_len
        pairs = load.sequences * load.seq_len * scores_in(length, self.window) / length
        return pairs / (2 if self.causal else 1)


class SplitWork:
    """`by_offsets` says whether the kernel is the variable-length one, which leaves results for backward."""

    def __init__(
        self, load: Workload, split: SplitAttention, width: int, scores: Scores, by_offsets: bool
    ) -> None:
        self.load, self.split, self.width = load, split, width
        self.scores, self.by_offsets = scores, by_offsets
        self.head_bytes = load.gemm_bytes * split.rows * width  # of the rows that a rank holds

    def _attention(self, scores: float, queries: tuple[int, int], keys: tuple[int, int]) -> Passes:
        """`queries` and `keys` are rows and heads."""
        values = 2 * self.width * (queries[0] * queries[1] + keys[0] * keys[1])
        flops = 4 * scores * queries[1] * self.width
        return kernels.attention(self.load.of_tokens(1), flops, values, self.width)

    def _copy(self, heads: float, vectorised: bool = False) -> Work:
        """Of the rank's rows of so many heads."""
        return moving("copy", round(2 * heads * self.head_bytes), bool(heads), vectorised)

    def _exchange(self, name: str, heads: float, ticket: int) -> Work:
        return (Exchange(name, ("context",), round(heads * self.head_bytes), ticket=ticket),)


class HeadsWork(SplitWork):
    def passes(self) -> Passes:
        split, ranks, tokens = self.split, self.split.ranks, self.load.sequences * self.load.seq_len
        pieces, keys_and_values = split.pieces, 2 * split.key_heads * split.key_copies
        last = 2 * len(pieces)

        def send(heads: int, ticket: int) -> Work:
            """Each rank gets so many heads."""
            return self._exchange("all-to-all", ranks * heads, ticket) * bool(heads)

        forward, backward = self._copy(keys_and_values * (split.key_copies > 1)), Work()
        for number, (queries, keys) in enumerate(pieces):
            forward += *self._copy(ranks * queries), *send(queries, number)
            forward += *self._copy(2 * ranks * keys), *send(2 * keys, number)
            backward = *self._copy(ranks * queries), *send(queries, number), *backward
        of_pieces = Work()
        for number, (queries, keys) in enumerate(pieces):
            attention = self._attention(self.scores.of(self.load), (tokens, queries), (tokens, keys or 1))
            forward += Arrival(number), *attention.forward, *send(queries, last)
            # The gradients of a key head that the pieces share are added up.
            packing = self._copy(ranks * (2 * keys or 5), vectorised=True)
            returning = *send(2 * keys, last), *send(queries, last)
            of_pieces = Arrival(number), *attention.backward, *packing, *returning, *of_pieces
        forward += Arrival(last), *self._copy(split.query_heads)
        backward += *of_pieces, Arrival(last)
        for heads in (split.query_heads, keys_and_values):  # They are joined, sorted by row, and packed.
            backward += self._copy(heads, vectorised=True) + self._copy(heads) * 2
        return Passes(forward, backward)

    def temporaries(self) -> int:
        """The gradients as they leave and as they arrive."""
        split = self.split
        return 2 * self.head_bytes * (split.query_heads + 2 * split.key_heads * split.key_copies)


class KeysWork(SplitWork):
    """The `keys` and `window` transports."""

    def passes(self) -> Passes:
        pieces, last, ahead = self.split.pieces, 2 * len(self.split.pieces), 2 * len(self.split.pieces) + 1
        forward, backward, homecoming = Work(), Work(), Work()
        for number, (queries, keys) in enumerate(pieces):
            leaving, fetching = self._copy(queries) + self._move(queries, number), self._fetch(keys, number)
            forward += self._copy(2 * keys) + leaving + fetching
            backward += leaving + fetching * bool(number or self.load.recomputed)
        for number, (queries, keys) in enumerate(pieces):
            tiles, home = self._tiles(queries, keys), len(pieces) + number
            sorting = self._copy(queries * self._sorts_queries)
            joining = self._copy(queries * self._moves_queries, vectorised=True) + sorting
            returning = self._move(queries, home)
            forward += *self._arrival(number), *sorting, *tiles.forward, *joining, *returning
            backward += self._arrival(number, bool(number or self.load.recomputed))
            backward += *sorting, *tiles.backward, *joining, *returning, *self._give_back(keys, last)
            homecoming += (Arrival(home), *self._copy(queries)) * self._moves_queries
        forward += homecoming + self._copy(self.split.query_heads, vectorised=True)
        # Each layer begins the first fetch of the one before it.
        backward += self._fetch(pieces[0][1], ahead) * (not self.load.recomputed)
        packing = self._copy(self.split.query_heads + 2 * self.split.key_heads, vectorised=True)
        return Passes(forward, (*backward, *homecoming, Arrival(last), *packing))

    def temporaries(self) -> int:
        """All pieces' keys and values, or their gradients, and those of the tiles of one piece."""
        split, fetched = self.split, 2 * self.head_bytes * self._fetched // self.split.rows
        heads = split.key_heads + max(keys for _, keys in split.pieces) * (1 + self._moves_queries)
        return fetched * heads

    @property
    def _moves_queries(self) -> bool:
        """Without documents, an encoder's queries all have the same work, and stay."""
        is_uneven = self.scores.causal or self.load.document_length is not None
        return self.split.transport == "keys" and is_uneven

    @property
    def _sorts_queries(self) -> bool:
        """Those of a single document arrive in the order of the tiles."""
        length = self.load.document_length or self.load.seq_len
        return self._moves_queries and length < self.split.ranks * self.split.rows

    @property
    def _fetched(self) -> int:
        """The rows of keys that a rank works with."""
        ranks, rows, window = self.split.ranks, self.split.rows, self.split.window
        if window and self.split.transport == "window":
            return min(ranks * rows, rows + window - 1)
        return ranks * rows

    def _tiles(self, queries: int, keys: int) -> Passes:
        """A piece's attention. The first of two tiles has the earlier half of each document's keys."""
        load, rows, fetched = self.load, self.split.rows, self._fetched
        if not self._moves_queries:
            passes = self._attention(self._own_scores(), (rows, queries), (fetched, keys))
        else:
            unseen = (load.document_length or load.seq_len) // 2 * self.scores.causal
            scores, passes = self.scores.of(load) / (2 * self.split.ranks), Passes()
            for seen in (fetched - unseen, fetched):
                passes += self._attention(scores, (rows // 2, queries), (seen, keys))
            adding = moving("add", 6 * load.gemm_bytes * (fetched - unseen) * keys * self.width, 2)
            passes += Passes(backward=adding)
        # With a mask, the backward pass repeats the forward pass.
        return passes if self.by_offsets else passes + Passes(backward=passes.forward)

    def _own_scores(self) -> float:
        """Of the last rank's queries. Those at a sequence's start, which others may hold, see fewer keys."""
        load, (ranks, rows, seq_len, _, _, window) = self.load, self.split
        if self.scores.document_length or not self.scores.causal or rows >= seq_len:
            return self.scores.of(load) / ranks
        seen = min(seq_len, self._fetched)
        return (scores_in(seen, window) - scores_in(seen - rows, window)) / 2

    def _move(self, queries: int, ticket: int) -> Work:
        """A rank computes a share of its own queries, or none if they are a small part of a document."""
        ranks = self.split.ranks
        all_leave = (self.load.document_length or self.load.seq_len) > 2 * self.split.rows
        heads = queries * ranks / (ranks - 1) if all_leave else queries
        return self._exchange("all-to-all", heads, ticket) * self._moves_queries

    def _arrival(self, ticket: int, with_keys: bool = True) -> Work:
        return (Arrival(ticket),) * (with_keys or self._moves_queries)

    def _fetch(self, keys: int, ticket: int) -> Work:
        if self.split.transport == "keys":
            return self._exchange("all-gather", 2 * keys * self.split.ranks, ticket)
        copies = self._copy(2 * keys * self._fetched / self.split.rows, vectorised=True)
        return copies + self._of_window(2 * keys, ticket)

    def _give_back(self, keys: int, ticket: int) -> Work:
        """The keys' gradients, and then the values'."""
        if self.split.transport == "keys":
            return self._exchange("reduce-scatter", keys * self.split.ranks, ticket) * 2
        return self._of_window(keys, ticket) * 2

    def _of_window(self, heads: int, ticket: int) -> Work:
        """All of these rows leave the rank, whereas an `Exchange` is taken to keep a share."""
        ranks, rows = self.split.ranks, self.split.rows
        return self._exchange("all-to-all", heads * (self._fetched / rows - 1) * ranks / (ranks - 1), ticket)
