"""The kernels under eager autograd. This costs half as much per call as the custom op in traced.py."""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops import launch


class FusedNorm(torch.autograd.Function):
    """Keeps one stream-sized tensor: x under the skip rule, else the normalised rows.

    The output would not do instead, since a zero weight erases the normalised value from it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        branch_bias: Tensor | None,
        row_keys: Tensor | None,
        settings: launch.Settings,
        with_copy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        out, copy, normalized, stats = launch.forward(
            x, branch, weight, bias, branch_bias, row_keys, settings, with_copy, True
        )
        ctx.save_for_backward(x if normalized is None else normalized, stats, weight, row_keys)
        ctx.set_materialize_grads(False)
        ctx.call = settings, branch.dtype
        return out, copy

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_copy: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the native kernels have no second derivative; pass kernels='torch'")
        saved, stats, weight, row_keys = ctx.saved_tensors
        # Hooks on saved tensors may hand back other strides.
        saved, stats, weight = saved.contiguous(), stats.contiguous(), weight.contiguous()
        row_keys = None if row_keys is None else row_keys.contiguous()
        settings, branch_dtype = ctx.call
        grad_out = torch.zeros_like(saved) if grad_out is None else grad_out.contiguous()
        grad_copy = None if grad_copy is None else grad_copy.contiguous()

        skip_rule = settings[0]
        passes_through = skip_rule and row_keys is None and branch_dtype == saved.dtype
        needs_grad = ctx.needs_input_grad
        wanted = (needs_grad[1] and not passes_through, needs_grad[3], needs_grad[4])
        grad_x, grad_branch, grad_weight, grad_bias, grad_branch_bias = launch.backward(
            grad_out, grad_copy, saved, stats, weight, row_keys, settings, branch_dtype, wanted
        )
        if passes_through:
            grad_branch = grad_out
        return grad_x, grad_branch, grad_weight, grad_bias, grad_branch_bias, None, None, None
