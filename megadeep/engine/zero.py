"""The sharded optimizer that DeepSpeed's engine steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor

from megadeep.optim.buffers import buffer_norm


class UpdateHooks(NamedTuple):
    """Our part in what follows the last backward pass."""

    reduce_gradients: Callable[[], None]
    counted: list[bool]  # for each buffer: whether this rank's copy counts in the gradient norm
    loss: Tensor  # if it is not finite, the step is skipped as it is for such a gradient
    on_skip: Callable[[], None]  # called while the gradients of a skipped step are still there


class FlatMemory(NamedTuple):
    """What DeepSpeed has allocated for one buffer. The last two are this data rank's partition."""

    weights: Tensor
    gradients: Tensor  # fp32, as are the others below
    master: Tensor
    master_gradients: Tensor


class FlatZero(BF16_Optimizer):
    """ZeRO-1 with one flat parameter per group. Despite its name, the base takes each in its own dtype."""

    def __init__(self, hooks: UpdateHooks, *arguments: Any, **options: Any) -> None:
        self.hooks = hooks
        super().__init__(*arguments, **options)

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
        gradients = zip(self.fp32_groups_gradients_flat, self.hooks.counted, strict=True)
        return [0 * self.hooks.loss, *(buffer_norm(flat) for flat, counts in gradients if counts)], {}

    def clear_hp_grads(self) -> None:
        if self.overflow:
            self.hooks.on_skip()
        super().clear_hp_grads()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """`step` has cleared the gradients already."""
