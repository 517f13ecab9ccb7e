"""The mesh of named axes, which makes every process group of a model."""

from collections.abc import Sequence

import torch.distributed as dist

from megadeep.config.layout import Axis, Layout
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.context.group import ContextGroup
from megadeep.parallel.experts import ExpertGroup


class Mesh:
    """One rank's view of a layout. All ranks must ask for the same new groups in the same order."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self.layout, self.rank = layout, rank
        self._groups: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def size(self, *axes: Axis) -> int:
        return self.layout.size(*axes)

    def index(self, *axes: Axis) -> int:
        """This rank's number within its group that spans these axes."""
        return self.layout.index(self.rank, *axes)

    def members(self, *axes: Axis) -> list[int]:
        return self.layout.members(self.rank, *axes)

    def group(self, *axes: Axis) -> dist.ProcessGroup:
        """This rank's group that spans these axes. Axes that come to the same ranks share one."""
        key = tuple(self.members(*axes))
        if key not in self._groups:
            self._groups[key] = self.new_group(*axes)
        return self._groups[key]

    def neighbours(self, *axes: Axis, count: int, is_new: bool = False) -> dist.ProcessGroup:
        """The `count` neighbours in this rank's group that spans these axes, which is cut into such runs."""
        starts = range(0, self.size(*axes), count)
        return self._cut(axes, [slice(start, start + count) for start in starts], is_new)

    def counterparts(self, *axes: Axis, count: int) -> dist.ProcessGroup:
        """The ranks that have the same place as this one, each among its `neighbours`."""
        return self._cut(axes, [slice(start, None, count) for start in range(count)], False)

    def _cut(self, axes: Sequence[Axis], parts: list[slice], is_new: bool) -> dist.ProcessGroup:
        members = self.members(*axes)
        key = next(tuple(members[part]) for part in parts if self.rank in members[part])
        if key in self._groups and not is_new:
            return self._groups[key]
        groups = [ranks[part] for ranks in self.layout.groups(*axes) for part in parts]
        group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(groups)[0]
        return group if is_new else self._groups.setdefault(key, group)

    def new_group(
        self, *axes: Axis, indices: Sequence[int] | None = None, max_ctas: int | None = None
    ) -> dist.ProcessGroup:
        """A group whose transfers wait for no other's. With `indices`, only those members join it.

        `max_ctas`, which is for GPUs only, is the most SMs that one of its NCCL kernels may take.
        """
        groups = self.layout.groups(*axes)
        chosen = groups if indices is None else [[ranks[index] for index in indices] for ranks in groups]
        return dist.new_subgroups_by_enumeration(chosen, pg_options=max_ctas and _capped(max_ctas))[0]

    def tensor_group(self, sequence: bool = False) -> TensorGroup:
        """The ranks that split each layer and, with `sequence`, the stream's tokens."""
        if self.size("tensor") == 1:
            return TensorGroup()
        return TensorGroup(self.index("tensor"), self.size("tensor"), self.group("tensor"), sequence)

    def context_group(self, sequence: bool = False) -> ContextGroup:
        """The ranks that split the tokens. Their group is new, so that no ZeRO transfer holds up a pass."""
        if self.size("context") == 1:
            return ContextGroup()
        sequence_ranks = self.size("tensor") if sequence else 1
        return ContextGroup(
            self.index("context"), self.size("context"), self.new_group("context"), sequence_ranks
        )

    def expert_group(self) -> ExpertGroup:
        """The ranks that split the experts. Their group is new, so that no ZeRO transfer holds up a pass."""
        if self.size("expert") == 1:
            return ExpertGroup()
        return ExpertGroup(self.index("expert"), self.size("expert"), self.new_group("expert"))


def _capped(max_ctas: int) -> object:
    """Options that gloo ignores, and that NCCL's back end gives to the communicator of each pair of ranks."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = max_ctas
    options._timeout = dist.distributed_c10d.default_pg_timeout  # torch warns if it is not the group's.
    return options
