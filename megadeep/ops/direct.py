"""The fused op as the trainer calls it: no checks, and parameters' gradients added straight to their `grad`.

The trainer builds every operand itself, contiguous and of the right dtype. Autograd's own route would cost
three more allocations and three more additions for each sublayer.
"""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops import launch


class _DirectNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor,
        parameters: tuple[Tensor, Tensor | None, Tensor],
        row_keys: Tensor | None,
        settings: launch.Settings,
        with_copy: bool,
    ) -> tuple[Tensor, Tensor]:
        problem, rounds = (
            launch.describe(x, branch.dtype, settings, True),
            with_copy and branch.dtype != x.dtype,
        )
        out, copy, normalized, stats = launch.forward(problem, x, branch, *parameters, row_keys, rounds, True)
        ctx.save_for_backward(x if normalized is None else normalized, stats, row_keys)
        ctx.call = problem, parameters, branch.dtype
        ctx.set_materialize_grads(False)
        # An alias gets a gradient of its own, which the kernel adds as it reads.
        return out, out.detach() if copy is None else copy

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_copy: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, stats, row_keys), (problem, (weight, bias, branch_bias), dtype) = ctx.saved_tensors, ctx.call
        totals = weight.grad, None if bias is None else bias.grad, branch_bias.grad
        grad_copy = None if grad_copy is None else grad_copy.contiguous()
        grads = launch.backward(
            problem, grad_out.contiguous(), grad_copy, saved, stats, weight, row_keys, dtype, totals
        )
        return *grads, None, None, None, None


direct_norm = super(torch.autograd.Function, _DirectNorm).apply
"""(x, branch, (weight, bias, branch_bias), row_keys, settings, with_copy) gives the stream and its copy.

Without `with_copy`, the second result must not be used.
"""
