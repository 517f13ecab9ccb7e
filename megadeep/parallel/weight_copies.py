"""Which of a stage's parameters have FP8 copies."""

from collections.abc import Iterable, Sequence

from megadeep.ops.fp8.casts import Casts
from megadeep.ops.fp8.weights import BOTH, WeightCopies, allocate
from megadeep.parallel.linear import ColumnParallelLinear, RowParallelLinear
from megadeep.parallel.shard import Slot


def weight_copies(
    slots: Iterable[Slot], directions: Sequence[int] = BOTH, pooled: bool = False
) -> WeightCopies:
    """The copies of those of these bound parameters that FP8 GEMMs read. In other precisions it has none.

    They get memory of their own, unless they are `pooled`.
    """
    linears = [
        slot.module
        for slot in slots
        if isinstance(slot.module, ColumnParallelLinear | RowParallelLinear)
        and slot.attribute == "weight"
        and slot.module.backend.fp8
    ]
    casts = linears[0].backend.casts if linears else Casts()
    copies = WeightCopies((each.weight for each in linears), casts, directions)
    if not pooled:
        allocate(copies)
    return copies
