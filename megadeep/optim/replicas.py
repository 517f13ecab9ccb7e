"""Summing a stage's gradients over the ranks that hold copies of its parameters."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from megadeep.model.cuts import StagePlan
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.groups import own_group
from megadeep.parallel.layout import Layout
from megadeep.parallel.shard import ParameterGroup


@dataclass(frozen=True)
class ReplicaGroups:
    """The ranks that hold the same elements as this one."""

    data: dist.ProcessGroup
    tensor: TensorGroup
    stages: dist.ProcessGroup | None  # those with the token embedding, where they are several
    first_stage: bool

    def is_primary(self, parameter_group: ParameterGroup) -> bool:
        """True on one copy within a data rank's model: the one that is counted and saved."""
        return (parameter_group.split or self.tensor.rank == 0) and (
            self.first_stage or not parameter_group.shared_by_stages
        )

    def reduce(self, gradient: Tensor, parameter_group: ParameterGroup) -> None:
        """Afterwards all copies hold the same bits, so their weights cannot drift apart."""
        # First, because two data groups may add in different orders; the steps below then even that out.
        if self.data.size() > 1:
            dist.all_reduce(gradient, group=self.data)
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
