"""The weights' FP8 copies, which are made when the weights change and serve every pass until then.

A GEMM needs both operands with the summed side along their rows, and a scale for each row. So a weight
[out, in] has two copies, which are rounded apart: itself for the output, and its transpose for the input's
gradient.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from megadeep.ops.fp8.casts import Casts, Matrices
from megadeep.ops.fp8.formulas import E4M3, Rows

FORWARD, BACKWARD = BOTH = 0, 1


class WeightCopies:
    """The FP8 copies of some bf16 weights. Those of one shape in one storage are cast by one launch.

    `allocate` gives each weight its `fp8_copies`, by direction. They never move, as CUDA graphs need.
    """

    def __init__(self, weights: Iterable[Any], casts: Casts, directions: Sequence[int] = BOTH) -> None:
        alike = defaultdict(list)
        for weight in weights:
            alike[weight.untyped_storage().data_ptr(), weight.shape, weight.stride()].append(weight)
            weight.fp8_copies = {}
        self.casts = casts
        self.batches = [_Batch(each, direction) for each in alike.values() for direction in directions]

    def refresh(self, directions: Iterable[int] = BOTH) -> None:
        """Casts the weights as they are now."""
        for direction in directions:
            for batch in self.batches:
                if batch.direction == direction:
                    self.casts.matrices(batch.source, batch.transposed, batch.out)


def allocate(*in_turn: WeightCopies) -> None:
    """Gives them all the same memory, which then holds the copies of whichever was refreshed last."""
    groups = [each.batches for each in in_turn if each.batches]
    if not groups:
        return
    like = groups[0][0].source.flat
    most_values = max(sum(batch.rows * batch.width for batch in group) for group in groups)
    all_values = like.new_zeros(most_values, dtype=torch.uint8).view(E4M3)
    all_scales = like.new_zeros(
        max(sum(batch.rows for batch in group) for group in groups), dtype=torch.float32
    )
    for group in groups:
        values, scales = all_values, all_scales
        for batch in group:
            batch.bind(values, scales)
            values, scales = values[batch.rows * batch.width :], scales[batch.rows :]


class _Batch:
    """Weights that are alike, and their copies for one direction, back to back."""

    out: Rows

    def __init__(self, weights: list[Any], direction: int) -> None:
        first, starts = weights[0].detach(), [weight.storage_offset() for weight in weights]
        stored = first if first.is_contiguous() else first.t()
        self.weights, self.direction = weights, direction
        self.source = Matrices(
            stored.as_strided((max(starts) + first.numel(),), (1,), 0), starts, stored.shape
        )
        self.transposed = first.is_contiguous() == (direction == BACKWARD)
        self.rows, self.width = len(weights) * first.shape[direction], first.shape[1 - direction]

    def bind(self, values: Tensor, scales: Tensor) -> None:
        self.out = Rows(values[: self.rows * self.width].view(self.rows, -1), scales[: self.rows, None])
        for weight, *own in zip(
            self.weights, *(each.chunk(len(self.weights)) for each in self.out), strict=True
        ):
            weight.fp8_copies[self.direction] = Rows(*own)
