"""The arithmetic of the mesh: its named axes, and where each rank sits on them. It needs no torch."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

from megadeep.errors import UserError

# From the outermost to the innermost. Tensor ranks are neighbours, so their traffic stays inside a node.
WholeAxis = Literal["pipeline", "data", "context", "tensor"]
AXES: tuple[WholeAxis, ...] = get_args(WholeAxis)
# For a mixture's experts, the data axis is two: ranks with the same experts, and neighbours with others.
Axis = Literal[WholeAxis, "expert_data", "expert"]
_NESTING: tuple[Axis, ...] = ("pipeline", "data", "expert_data", "expert", "context", "tensor")
_OPTIONAL = ("expert", "context")

# Code names the axes by their job, so that a new axis only has to join the right lists here.
BATCH: tuple[Axis, ...] = ("data",)  # Ranks along these read different sequences.
REPLICAS: tuple[Axis, ...] = ("data", "context")  # They hold the same weights, and divide their state.
STAGE: tuple[Axis, ...] = (*REPLICAS, "tensor")  # They hold the same layers.
EXPERT_REPLICAS: tuple[Axis, ...] = ("expert_data", "context")  # The same, for the routed experts.


@dataclass(frozen=True)
class Layout:
    """The number of ranks along each axis."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: int = 1  # It divides `data`, and adds no ranks.
    context: int = 1

    @property
    def expert_data(self) -> int:
        return self.data // self.expert

    @property
    def ranks(self) -> int:
        return self.size(*AXES)

    @property
    def degrees(self) -> dict[str, int]:
        """Each axis's size by its name, which is also its key in the `parallel` section."""
        return dict(vars(self))

    @property
    def record(self) -> dict[str, int]:
        """The `degrees` for logs and checkpoints, without an expert or a context axis of one rank."""
        return {axis: size for axis, size in self.degrees.items() if axis not in _OPTIONAL or size > 1}

    def size(self, *axes: Axis) -> int:
        """The number of ranks in a group that spans these axes."""
        return math.prod(getattr(self, axis) for axis in axes)

    def index(self, rank: int, *axes: Axis) -> int:
        """A rank's number within its group that spans these axes."""
        index = 0
        for axis in sorted(axes, key=_NESTING.index):
            index = index * self.size(axis) + rank // self._stride(axis) % self.size(axis)
        return index

    def members(self, rank: int, *axes: Axis) -> list[int]:
        """The ranks, in ascending order, that differ from `rank` only along these axes."""
        first = rank - sum(self.index(rank, axis) * self._stride(axis) for axis in axes)
        steps = ([n * self._stride(axis) for n in range(self.size(axis))] for axis in axes)
        return sorted(first + sum(offsets) for offsets in product(*steps))

    def groups(self, *axes: Axis) -> list[list[int]]:
        """All groups that span these axes. Each rank is in one of them."""
        return [self.members(rank, *axes) for rank in range(self.ranks) if self.index(rank, *axes) == 0]

    def outermost(self, ranks: Sequence[int]) -> Axis:
        """The outermost axis along which these ranks differ. It names the kind of their traffic."""
        differing = (axis for axis in AXES if len({self.index(rank, axis) for rank in ranks}) > 1)
        return next(differing, AXES[-1])

    def micro_batches(self, global_batch: int, micro_batch: int) -> int:
        """The number of micro-batches that each rank runs in a step."""
        return global_batch // (micro_batch * self.size(*BATCH))

    def check_vocabulary(self, size: int) -> None:
        if size < self.tensor:
            raise UserError(f"parallel.tensor={self.tensor} is more than the vocabulary's {size} ids")

    def _stride(self, axis: Axis) -> int:
        inner = _NESTING[_NESTING.index(axis) + 1 :]
        return self.size(*(each for each in inner if each in AXES)) * (
            self.expert if axis == "expert_data" else 1
        )

    def __str__(self) -> str:
        sizes = " × ".join(f"{axis} {size}" for axis, size in self.record.items() if axis in AXES)
        return sizes + f", expert {self.expert}" * (self.expert > 1)


def fewest_in_a_node(ranks: Iterable[int], per_node: int) -> int:
    """The least number of these ranks that any of their nodes has. A node holds `per_node` neighbours."""
    return min(Counter(rank // per_node for rank in ranks).values())
