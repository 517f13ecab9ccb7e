"""DeepSpeed's ZeRO-1 with fp32 masters and gradients, for buffers whose gradients are written directly."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor

from megadeep.optim.buffers import ROW

# The base class imports Muon, whose unused @torch.compile would cost every rank seconds at start-up.
with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")


class FlatZero(BF16_Optimizer):
    """One flat parameter per group. Despite its name, the base class takes each group in its own dtype."""

    counted: list[bool]  # per group: whether this rank's copy counts in the gradient norm
    loss: Tensor  # if it is not finite, the step is skipped as it is for such a gradient
    on_skip: Callable[[], None]  # called while the gradients of a skipped step are still there

    def _link_all_hp_params(self) -> None:
        # An fp32 buffer is its own master, which saves 4 bytes a parameter and a copy each step.
        for master, partitions in zip(
            self.fp32_groups_flat_partition, self.bf16_partitioned_groups, strict=True
        ):
            if partitions[self.dp_rank].dtype == torch.float32:
                master.data = partitions[self.dp_rank].data
        super()._link_all_hp_params()

    def get_grads_for_norm(self, for_clipping: bool = False) -> Any:
        if for_clipping:  # The base class would multiply them all by 1.
            return self.fp32_groups_gradient_flat_partition if self._global_grad_norm > self.clip_grad else []
        gradients = zip(self.fp32_groups_gradients_flat, self.counted, strict=True)
        return [0 * self.loss, *(_norm(gradient) for gradient, counts in gradients if counts)], {}

    def clear_hp_grads(self) -> None:
        if self.overflow:
            self.on_skip()
        super().clear_hp_grads()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """`step` has cleared the gradients already."""


def _norm(flat: Tensor) -> Tensor:
    """One fp32 sum over a whole buffer loses digits, and how many would depend on the layout."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(flat.view(-1, ROW), dim=1), dtype=torch.float64)
