"""Process groups that DeepSpeed does not make for us."""

import torch.distributed as dist

from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.layout import Layout


def tensor_group(layout: Layout, rank: int) -> TensorGroup:
    """All ranks must call it."""
    if layout.tensor == 1:
        return TensorGroup()
    return TensorGroup(rank % layout.tensor, layout.tensor, own_group(layout.tensor_groups()))


def own_group(groups: list[list[int]]) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration(groups)[0]
