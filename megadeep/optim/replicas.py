"""The transfers between the ranks that hold copies of a stage's parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.model.cuts import StagePlan
from megadeep.ops import compat
from megadeep.optim.memory import FlatMemory
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.groups import own_group
from megadeep.parallel.layout import Layout
from megadeep.parallel.shard import ParameterGroup

Wait = Callable[[], object]  # ends a transfer; on a GPU it holds the stream, not the host


@dataclass(frozen=True)
class ReplicaGroups:
    """The ranks that hold the same elements as this one."""

    data: dist.ProcessGroup
    tensor: TensorGroup
    stage: dist.ProcessGroup | None  # the data and tensor ranks together, where Muon needs them
    stages: dist.ProcessGroup | None  # those with the token embedding, where they are several
    first_stage: bool

    def is_primary(self, parameter_group: ParameterGroup) -> bool:
        """True on one copy within a data rank's model: the one that is counted and saved."""
        return (parameter_group.split or self.tensor.rank == 0) and (
            self.first_stage or not parameter_group.shared_by_stages
        )

    def start_reduction(self, held: FlatMemory) -> Wait:
        """Starts to reduce-scatter a buffer's gradients over the data ranks, in place."""
        if self.data.size() == 1:
            return lambda: None
        if not held.gradients.is_cpu:
            return compat.reduce_scatter(
                held.own_gradients, held.gradients, group=self.data, async_op=True
            ).wait
        # gloo's reduce-scatter is an all-reduce, which sends twice as much.
        terms = torch.empty_like(held.gradients)
        work = dist.all_to_all_single(terms, held.gradients, group=self.data, async_op=True)

        def add_up() -> None:
            work.wait()
            torch.sum(terms.view(self.data.size(), -1), dim=0, out=held.own_gradients)

        return add_up

    def start_gather(self, held: FlatMemory) -> Wait:
        """Starts to all-gather a buffer's weights over the data ranks, in place."""
        if self.data.size() == 1:
            return lambda: None
        return compat.all_gather(held.weights, held.own_weights, self.data, async_op=True).wait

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


def embedding_group(layout: Layout, plans: list[list[StagePlan]], tied: bool) -> dist.ProcessGroup | None:
    """This rank's group of the stages that share the token embedding. All ranks must call it."""
    stages = [stage for stage, held in enumerate(plans) if any(plan.holds_tokens(tied) for plan in held)]
    if len(stages) == 1:
        return None
    members = [
        [layout.rank_at(stage, data_rank, tensor_rank) for stage in stages]
        for data_rank in range(layout.data)
        for tensor_rank in range(layout.tensor)
    ]
    return own_group(members)


def stage_group(layout: Layout) -> dist.ProcessGroup:
    """This rank's group of all that run its pipeline stage. All ranks must call it."""
    size = layout.data * layout.tensor
    return own_group([list(range(first, first + size)) for first in range(0, layout.ranks, size)])
