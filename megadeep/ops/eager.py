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
        problem: launch.Problem,
        with_copy: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, copy, normalized, stats = launch.forward(
            problem, x, branch, weight, bias, branch_bias, row_keys, with_copy, True
        )
        skip_rule = normalized is None
        ctx.save_for_backward(x if skip_rule else normalized, weight, row_keys)
        grad_passes_through = skip_rule and row_keys is None and branch.dtype == x.dtype
        # The statistics are small and nothing else can change them, so saving them would only cost time.
        ctx.call = problem, stats, branch.dtype, grad_passes_through
        if copy is None:
            return out
        ctx.set_materialize_grads(False)
        return out, copy

    @staticmethod
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_copy: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the native kernels have no second derivative; pass kernels='torch'")
        problem, stats, branch_dtype, grad_passes_through = ctx.call
        saved, weight, row_keys = ctx.saved_tensors
        # Hooks on saved tensors may hand back other strides.
        saved, weight = saved.contiguous(), weight.contiguous()
        row_keys = None if row_keys is None else row_keys.contiguous()
        grad_out = torch.zeros_like(saved) if grad_out is None else grad_out.contiguous()
        grad_copy = None if grad_copy is None else grad_copy.contiguous()

        needs_grad = ctx.needs_input_grad
        of_parameters = (
            torch.empty_like(weight),
            torch.empty_like(weight) if needs_grad[3] else None,
            torch.empty_like(weight) if needs_grad[4] else None,
        )
        wanted = branch_dtype if needs_grad[1] and not grad_passes_through else None
        grad_x, grad_branch = launch.backward(
            problem, grad_out, grad_copy, saved, stats, weight, row_keys, wanted, of_parameters
        )
        return grad_x, grad_out if grad_passes_through else grad_branch, *of_parameters, None, None, None


# Function.apply is a Python wrapper around this. It serves torch.func, which the kernels do not support, and
# it costs more than the kernels themselves on a small input.
apply_fused_norm = super(torch.autograd.Function, FusedNorm).apply
