"""How attention runs when context ranks split the tokens: what travels, and in how many pieces.

In each transport one rank computes a query's whole softmax.

- `heads`: an all-to-all gives each rank all tokens of some heads, as in DeepSpeed Ulysses.
- `keys`: each rank all-gathers the keys and values, and the queries go where the work is even.
- `window`: the queries stay, and each rank fetches the window of keys and values before its own.
"""

import math
from itertools import pairwise
from typing import Literal, NamedTuple

Transport = Literal["heads", "keys", "window"]

# The first tokens of a sequence see less than a window. With this many windows, that idles a rank little.
_FEWEST_WINDOWS = 8
_MOST_KEY_PIECES = 8
_QUERIES_THAT_FILL_A_GPU = 128 * 128  # a tile for each multiprocessor, over all heads


def rows_of_a_rank(rows: int, ranks: int, sequence_ranks: int = 1) -> int:
    """The rows that each context rank holds of a micro-batch's. The last ranks' may end in padding.

    They can be halved, and divided among the tensor ranks of sequence parallelism.
    """
    multiple = math.lcm(2, sequence_ranks)
    return rows if ranks == 1 else -(-rows // (ranks * multiple)) * multiple


class SplitAttention(NamedTuple):
    """One tensor rank's heads in a self-attention, on two or more context ranks."""

    ranks: int
    rows: int  # that each of them holds
    seq_len: int
    query_heads: int
    key_heads: int
    window: int | None

    @property
    def traffic(self) -> dict[Transport, float]:
        """For each transport that can serve, the heads' rows that a rank sends in both passes together."""
        ranks, rows, seq_len, queries, keys, window = self
        leaving = rows * (ranks - 1) / ranks
        # The backward pass fetches the keys and values again, and sends their gradients back.
        found: dict[Transport, float] = {"keys": 6 * keys * rows * (ranks - 1) + 4 * queries * leaving}
        if queries % ranks == 0:
            found["heads"] = 4 * (queries + keys * self.key_copies) * leaving
        if window and window * _FEWEST_WINDOWS <= seq_len:
            found["window"] = 6 * keys * (window - 1)
        return found

    @property
    def transport(self) -> Transport:
        return min(self.traffic, key=self.traffic.__getitem__)

    @property
    def key_copies(self) -> int:
        """Under `heads`, the ranks that get each key head, as their query heads share it."""
        return math.lcm(self.key_heads, self.ranks) // self.key_heads

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """The query and key heads of each piece that a rank computes. One travels while another is computed.

        Under `heads`, a rank with one key head splits only its queries, and the later pieces have no keys.
        """
        queries, keys, most = self.query_heads, self.key_heads, _MOST_KEY_PIECES
        if self.transport == "heads":
            queries, keys = queries // self.ranks, keys * self.key_copies // self.ranks
            most = min(max(self.rows * self.ranks * queries // _QUERIES_THAT_FILL_A_GPU, 2), 4)
            if keys == 1:
                return [(count, int(not piece)) for piece, count in enumerate(_even_parts(queries, most))]
        return [(count * queries // keys, count) for count in _even_parts(keys, most)]


def _even_parts(count: int, most: int) -> list[int]:
    parts = min(count, most)
    return [stop - start for start, stop in pairwise(count * part // parts for part in range(parts + 1))]
