"""The context ranks, and the rows of a micro-batch that each holds."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megadeep.description.context import rows_of_a_rank

Arriving = Callable[[], Tensor]  # ends a transfer; on a GPU it holds the stream, not the host


@dataclass(frozen=True, eq=False)
class ContextGroup:
    """The default is one rank, which holds all tokens.

    A micro-batch has a row for each token, sequence after sequence, and each rank holds a run of them.
    """

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    sequence_ranks: int = 1  # the tensor ranks that split those rows again
    routes: dict[Hashable, Any] = field(default_factory=dict)  # those that the tokens do not change
    _streams: dict[int, torch.cuda.Stream] = field(default_factory=dict)

    def rows(self, tokens: int) -> int:
        """How many rows each rank holds, of a micro-batch with so many tokens."""
        return rows_of_a_rank(tokens, self.size, self.sequence_ranks)

    def held(self, values: Tensor, fill: int = 0) -> Tensor:
        """[tokens] to this rank's [rows]. Those beyond the last token get `fill`."""
        if self.size == 1:
            return values
        rows = self.rows(len(values))
        own = values[self.rank * rows : (self.rank + 1) * rows]
        return own if len(own) == rows else F.pad(own, (0, rows - len(own)), value=fill)

    def in_place(self, held: Tensor, tokens: int, fill: int = 0) -> Tensor:
        """This rank's [rows] to [tokens], with `fill` for the other ranks' tokens."""
        if self.size == 1:
            return held
        before, after = self.rank * len(held), (self.size - 1 - self.rank) * len(held)
        return F.pad(held, (before, after), value=fill)[:tokens]

    def sum(self, terms: Tensor) -> Tensor:
        """All-reduces in place, outside autograd."""
        if self.size > 1:
            dist.all_reduce(terms, group=self.process_group)
        return terms

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Arriving:
        """Starts to send so many rows to each rank. By default all get equally many."""
        out = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        work = dist.all_to_all_single(out, rows, received, sent, self.process_group, async_op=True)
        return lambda: (work.wait(), out)[1]

    def on_lane(self, number: int, device: torch.device) -> AbstractContextManager[Any]:
        """On a GPU, what is launched inside runs beside the other lanes, until `join_lanes`."""
        if device.type != "cuda":
            return nullcontext()
        if number not in self._streams:
            self._streams[number] = torch.cuda.Stream()
        self._streams[number].wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self._streams[number])

    def join_lanes(self) -> None:
        for stream in self._streams.values():
            torch.cuda.current_stream().wait_stream(stream)
