"""The transfers between the ranks that hold copies of a stage's parameters."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.config.layout import EXPERT_REPLICAS, REPLICAS, Axis
from megadeep.config.zero import Zero
from megadeep.ops import compat
from megadeep.optim.memory import FlatMemory, HeldMemory
from megadeep.optim.side_stream import Wait
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.mesh import Mesh
from megadeep.parallel.shard import ParameterGroup


class Holders(NamedTuple):
    """The ranks that divide a parameter's optimizer state."""

    data: dist.ProcessGroup
    # For an optimizer of whole matrices: the same ranks, and those with their tensor ranks.
    of_whole_matrices: dist.ProcessGroup
    of_split_matrices: dist.ProcessGroup
    copies: dist.ProcessGroup | None  # the ranks that own the same range, beyond `parallel.zero_ranks`
    replicas: int  # all that hold the parameter

    @classmethod
    def of(cls, mesh: Mesh, axes: tuple[Axis, ...], zero: Zero, whole_matrices: bool) -> Self:
        replicas, tensor = mesh.size(*axes), mesh.size("tensor")
        count = zero.dividing(replicas)
        data = whole = split = mesh.neighbours(*axes, count=count)
        if whole_matrices:  # An offloaded update runs beside the next passes, and must not hold theirs up.
            whole = mesh.neighbours(*axes, count=count, is_new=zero.offload)
            split = whole
            if tensor > 1:
                split = mesh.neighbours(*axes, "tensor", count=count * tensor, is_new=zero.offload)
        return cls(
            data, whole, split, mesh.counterparts(*axes, count=count) if count < replicas else None, replicas
        )


@dataclass(frozen=True)
class ReplicaGroups:
    """The ranks that hold the same elements as this one."""

    dense: Holders
    routed: Holders  # of a mixture's experts; without an expert axis they are the same ranks
    tensor: TensorGroup
    stages: dist.ProcessGroup | None  # those with the token embedding, where they are several
    first_stage: bool

    @classmethod
    def of(
        cls, mesh: Mesh, tensor: TensorGroup, token_holders: list[int], zero: Zero, whole_matrices: bool
    ) -> Self:
        """Makes the process groups, so all ranks must call it.

        `token_holders` are the pipeline ranks that hold the token embedding.
        """
        stages = mesh.new_group("pipeline", indices=token_holders) if token_holders[1:] else None
        dense = routed = Holders.of(mesh, REPLICAS, zero, whole_matrices)
        if mesh.size("expert") > 1:
            routed = Holders.of(mesh, EXPERT_REPLICAS, zero, whole_matrices)
        return cls(dense, routed, tensor, stages, mesh.index("pipeline") == 0)

    def holders(self, parameter_group: ParameterGroup) -> Holders:
        return self.routed if parameter_group.routed else self.dense

    def is_primary(self, parameter_group: ParameterGroup) -> bool:
        """True on one of the ranks that own the same range: the one that is counted and saved."""
        copies = self.holders(parameter_group).copies
        return (
            (parameter_group.split or self.tensor.rank == 0)
            and (self.first_stage or not parameter_group.shared_by_stages)
            and (copies is None or copies.rank() == 0)
        )

    def start_reduction(self, held: FlatMemory) -> Wait:
        """Starts to reduce-scatter a buffer's gradients over the data ranks, in place."""
        if (data := self.holders(held.buffer.parameter_group).data).size() == 1:
            return lambda: None
        if not held.gradients.is_cpu:
            return compat.reduce_scatter(
                held.reduced_gradients, held.gradients, group=data, async_op=True
            ).wait
        # gloo's reduce-scatter is an all-reduce, which sends twice as much.
        pooled = held.placement.received_gradients
        terms = torch.empty_like(held.gradients) if pooled is None else pooled
        work = dist.all_to_all_single(terms, held.gradients, group=data, async_op=True)

        def add_up() -> None:
            work.wait()
            torch.sum(terms.view(data.size(), -1), dim=0, out=held.reduced_gradients)

        return add_up

    def start_sum_of_copies(self, gradient: Tensor, parameter_group: ParameterGroup) -> Wait:
        """Starts to add up a reduce-scattered range over the ranks that own the same one."""
        if (copies := self.holders(parameter_group).copies) is None:
            return lambda: None
        return dist.all_reduce(gradient, group=copies, async_op=True).wait

    def start_gather(self, held: HeldMemory, own_weights: Tensor | None = None) -> Wait:
        """Starts to all-gather a buffer's weights. Give `own_weights` if its own are not on the device."""
        if (data := self.holders(held.buffer.parameter_group).data).size() == 1:
            return lambda: None
        own = held.own_weights if own_weights is None else own_weights
        # Autograd may have saved pooled weights, and must not take their return for a change.
        whole = held.weights.data
        if not (whole.is_cpu and held.buffer.key.pooled):
            return compat.all_gather(whole, own, data, async_op=True).wait
        # gloo's all-gather goes through a temporary, which its broadcast does not.
        parts = whole.chunk(data.size())
        parts[data.rank()].copy_(own)
        works = [
            dist.broadcast(part, group=data, group_src=rank, async_op=True) for rank, part in enumerate(parts)
        ]
        return lambda: [work.wait() for work in works]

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
