"""The records in which a part says what its passes do. They count bytes and FLOPs, and know no hardware."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from megadeep.config.layout import Axis, Layout
from megadeep.description.context import rows_of_a_rank
from megadeep.description.tensors import TensorSpec


class Workload(NamedTuple):
    """One micro-batch, and the way in which a rank computes it."""

    sequences: int
    seq_len: int
    layout: Layout
    splits_tokens: bool  # sequence parallelism
    bf16: bool
    native: bool  # megadeep's kernels; else plain PyTorch's
    on_gpu: bool
    compiled: bool = False
    document_length: int | None = None  # a typical one, where attention stays within each
    recomputed: bool = False  # the layer
    frozen: frozenset[str] = frozenset()  # the names, within the layer, that `train.freeze` matches
    selective: bool = False  # selective recomputation
    recomputes_up: bool = False  # Under it, the layer's feed-forward runs its first GEMM again.
    fp8: bool = False  # for the forward and input-gradient GEMMs of the parts that take it

    @property
    def tokens(self) -> int:
        """Those that one context rank holds, with its padding."""
        sequence_ranks = self.layout.tensor if self.splits_tokens else 1
        return rows_of_a_rank(self.sequences * self.seq_len, self.layout.context, sequence_ranks)

    def of_tokens(self, tokens: int) -> "Workload":
        """So many of this rank's tokens, for work that takes each by itself."""
        return self._replace(sequences=1, seq_len=tokens, layout=replace(self.layout, context=1))

    @property
    def held_tokens(self) -> int:
        """The tokens whose residual stream one rank holds."""
        return self.share(self.tokens) if self.splits_tokens else self.tokens

    @property
    def gemm_bytes(self) -> int:
        """The size of a value that a GEMM reads or writes."""
        return 2 if self.bf16 else 4

    def share(self, count: int) -> int:
        """The largest part of `count` rows that one tensor rank gets."""
        return -(-count // self.layout.size("tensor"))

    def trains(self, tensor: TensorSpec) -> bool:
        return tensor.trains and tensor.name not in self.frozen


class Kernel(NamedTuple):
    """One launch on a GPU. The dry run writes the same record for each kernel that it sees."""

    name: str
    place: str  # in the source, if it was traced
    kind: str  # gemm, attention, norm (the fused op) or other
    moved: int  # bytes read and written
    flops: float = 0
    width: int = 0  # a GEMM's shortest side, or a head's width
    bf16: bool = True
    vectorised: bool = True  # PyTorch's kernels are not, where they cast, broadcast, stride or sum
    row_length: int = 0  # of the largest operand, along its memory
    deferrable: bool = False  # It computes a weight's gradient, which a schedule may put off.
    fp8: bool = False  # a GEMM's operands


class Exchange(NamedTuple):
    """A collective within a pass. In a group of one rank, only the kernels `beside` it run."""

    name: str  # all-reduce, all-gather, reduce-scatter or all-to-all
    axes: tuple[Axis, ...]
    size: int  # the bytes of the whole tensor; in an all-to-all, of all that one rank hands in
    beside: tuple[Kernel, ...] = ()  # These run while it is on its way.
    ticket: int | None = None  # With one, all that follows runs beside it, until its `Arrival`.
    neighbours: int | None = None  # Only so many of the ranks along the axes take part.

    def members(self, layout: Layout) -> int:
        return self.neighbours or layout.size(*self.axes)

    def sent(self, layout: Layout) -> int:
        return bytes_sent(self.name, self.size, self.members(layout))


def bytes_sent(collective: str, size: int, members: int) -> int:
    """Returns the bytes that each member of a collective sends.

    That is all of the tensor but its own part, and twice as much in an all-reduce.
    """
    return size * (2 if collective == "all-reduce" else 1) * (members - 1) // members


class Arrival(NamedTuple):
    """The kernels that follow need the exchange with this ticket, and all exchanges that began before it."""

    ticket: int


class HostWait(NamedTuple):
    """The host reads a result, so it launches nothing more until the GPU has done all that came before."""

    reason: str


Work = tuple[Kernel | Exchange | Arrival | HostWait, ...]


@dataclass(frozen=True)
class Passes:
    """What one rank does for one micro-batch. The order counts only around an exchange or a wait."""

    forward: Work = ()
    backward: Work = ()

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def __mul__(self, times: int) -> "Passes":
        return Passes(self.forward * times, self.backward * times)
