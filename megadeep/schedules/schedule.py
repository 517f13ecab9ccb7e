"""What each value of `parallel.schedule` means."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Literal

from megadeep.schedules import orders
from megadeep.schedules.orders import Pass

ScheduleName = Literal["1f1b", "interleaved", "zero-bubble", "dualpipev"]

_ORDERS = {
    "1f1b": orders.interleaved,
    "interleaved": orders.interleaved,
    "zero-bubble": orders.zero_bubble,
    "dualpipev": orders.dual_pipe_v,
}


@dataclass(frozen=True)
class Schedule:
    """Where a pipeline's stages lie, and in which order each rank runs their passes."""

    name: ScheduleName = "1f1b"
    ranks: int = 1
    chunks: int = 1  # stages on each rank

    @classmethod
    def of(cls, name: ScheduleName, ranks: int, chunks: int) -> "Schedule":
        """Builds the schedule from the config's values. A single rank has no bubble, so it gets one stage."""
        if ranks == 1:
            return cls()
        return cls(name, ranks, {"1f1b": 1, "dualpipev": 2}.get(name, chunks))

    @property
    def stages(self) -> int:
        return self.ranks * self.chunks

    @property
    def defers_weights(self) -> bool:
        """Whether the weights' gradients have passes of their own."""
        return self.name == "zero-bubble"

    @property
    def least_micro_batches(self) -> int:
        return self.stages if self.name == "dualpipev" else 1

    def stages_of(self, rank: int) -> list[int]:
        """Returns a rank's stages, by chunk. They are assigned round-robin, or in a V under DualPipeV."""
        if self.name == "dualpipev":
            return [rank, self.stages - 1 - rank]
        return list(range(rank, self.stages, self.ranks))

    def place_of(self, stage: int) -> tuple[int, int]:
        """The rank that holds a stage, and which of its chunks it is."""
        chunk, rank = divmod(stage, self.ranks)
        return (self.ranks - 1 - rank if chunk and self.name == "dualpipev" else rank), chunk

    def order(self, rank: int, micro_batches: int) -> list[Pass]:
        """A rank's passes in a training step. Each chunk takes the micro-batches in ascending order."""
        return _ORDERS[self.name](rank, self.ranks, self.chunks, micro_batches)

    def forward_order(self, rank: int, micro_batches: int) -> list[Pass]:
        """A rank's passes in an evaluation, where micro-batches enter as fast as a rank can take them."""
        stages = self.stages_of(rank)
        passes = (Pass("forward", *each) for each in product(range(self.chunks), range(micro_batches)))
        return sorted(passes, key=lambda each: stages[each.chunk] + self.chunks * each.micro_batch)

    def peak_held(
        self, rank: int, micro_batches: int, saved: Sequence[int], deferred: Sequence[int] | None = None
    ) -> int:
        """Returns the peak of a rank's activation memory, in the unit of `saved` and `deferred`.

        Both have one size for each chunk. A micro-batch holds `saved` from its forward pass to its backward
        pass. If the schedule defers weight gradients, it then holds `deferred` until its weights pass.
        """
        waiting = deferred if deferred and self.defers_weights else [0] * self.chunks
        changes = {
            "forward": saved,
            "backward": [after - before for before, after in zip(saved, waiting, strict=True)],
            "weights": [-size for size in waiting],
        }
        return max(accumulate(changes[kind][chunk] for kind, chunk, _ in self.order(rank, micro_batches)))

    def in_flight(self, rank: int, micro_batches: int) -> list[int]:
        """For each chunk, the most micro-batches that have begun and still have a pass to run."""
        only = [[int(chunk == other) for other in range(self.chunks)] for chunk in range(self.chunks)]
        return [self.peak_held(rank, micro_batches, counted, counted) for counted in only]

    def __str__(self) -> str:
        return self.name if self.chunks == 1 else f"{self.name}, {self.chunks} stages on each rank"
