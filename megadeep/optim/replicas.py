"""The transfers between the ranks that hold copies of a stage's parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.config.layout import EXPERT_REPLICAS, REPLICAS, Axis
from megadeep.ops import compat
from megadeep.optim.memory import FlatMemory, FrozenMemory
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.mesh import Mesh
from megadeep.parallel.shard import ParameterGroup

Wait = Callable[[], object]  # ends a transfer; on a GPU it holds the stream, not the host


class Holders(NamedTuple):
    """The ranks that divide a parameter's optimizer state."""

    data: dist.ProcessGroup
    with_tensor: dist.ProcessGroup  # those and their tensor ranks, for an optimizer of whole matrices

    @classmethod
    def of(cls, mesh: Mesh, axes: tuple[Axis, ...], whole_matrices: bool) -> Self:
        with_tensor = mesh.group(*axes, "tensor") if whole_matrices else mesh.group(*axes)
        return cls(mesh.group(*axes), with_tensor)


@dataclass(frozen=True)
class ReplicaGroups:
    """The ranks that hold the same elements as this one."""

    dense: Holders
    routed: Holders  # of a mixture's experts; without an expert axis they are the same ranks
    tensor: TensorGroup
    stages: dist.ProcessGroup | None  # those with the token embedding, where they are several
    first_stage: bool

    @classmethod
    def of(cls, mesh: Mesh, tensor: TensorGroup, token_holders: list[int], whole_matrices: bool) -> Self:
        """Makes the process groups, so all ranks must call it.

        `token_holders` are the pipeline ranks that hold the token embedding.
        """
        stages = mesh.new_group("pipeline", indices=token_holders) if token_holders[1:] else None
        dense, routed = (Holders.of(mesh, axes, whole_matrices) for axes in (REPLICAS, EXPERT_REPLICAS))
        return cls(dense, routed, tensor, stages, mesh.index("pipeline") == 0)

    def holders(self, parameter_group: ParameterGroup) -> Holders:
        return self.routed if parameter_group.routed else self.dense

    def is_primary(self, parameter_group: ParameterGroup) -> bool:
        """True on one copy within a data rank's model: the one that is counted and saved."""
        return (parameter_group.split or self.tensor.rank == 0) and (
            self.first_stage or not parameter_group.shared_by_stages
        )

    def start_reduction(self, held: FlatMemory) -> Wait:
        """Starts to reduce-scatter a buffer's gradients over the data ranks, in place."""
        if (data := self.holders(held.buffer.parameter_group).data).size() == 1:
            return lambda: None
        if not held.gradients.is_cpu:
            return compat.reduce_scatter(held.own_gradients, held.gradients, group=data, async_op=True).wait
        # gloo's reduce-scatter is an all-reduce, which sends twice as much.
        terms = torch.empty_like(held.gradients)
        work = dist.all_to_all_single(terms, held.gradients, group=data, async_op=True)

        def add_up() -> None:
            work.wait()
            torch.sum(terms.view(data.size(), -1), dim=0, out=held.own_gradients)

        return add_up

    def start_gather(self, held: FlatMemory | FrozenMemory) -> Wait:
        """Starts to all-gather a buffer's weights over the data ranks, in place."""
        if (data := self.holders(held.buffer.parameter_group).data).size() == 1:
            return lambda: None
        return compat.all_gather(held.weights, held.own_weights, data, async_op=True).wait

    def even_out(self, gradient: Tensor, parameter_group: ParameterGroup) -> None:
        """Gives the stages' and tensor ranks' copies the same bits, so that their weights cannot drift apart.

        It follows the data ranks' reduction, because two data groups may add in different orders.
        """
        if parameter_group.shared_by_stages and self.stages is not None:
            dist.all_reduce(gradient, group=self.stages)
        if not parameter_group.split and self.tensor.size > 1:
            if not self.tensor.sequence:
                # A mean of what should be equal: unlike a broadcast, it lets no rank's NaN go unseen.
                gradient.div_(self.tensor.size)
            dist.all_reduce(gradient, group=self.tensor.process_group)
