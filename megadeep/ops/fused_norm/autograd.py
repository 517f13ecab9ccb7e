"""The kernels under eager autograd. This costs half as much per call as the compiler's operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megadeep.ops.compat import fast_apply
from megadeep.ops.fused_norm import launch
from megadeep.ops.fused_norm.formulas import NormParameters
from megadeep.ops.recomputing import set_origin


class FusedNorm(torch.autograd.Function):
    """Keeps one stream-sized tensor: x under the skip rule, else the normalised rows.

    With `problem.saves_output` it keeps the output's copy instead, which the next GEMM keeps anyway. That
    needs a norm without a bias: beside a bias, a small weight's term is rounded away.

    Autograd does not look into `parameters`. With `problem.accumulate` the kernel adds to their `grad`
    itself, which saves three allocations and three additions. Otherwise they are given again as `tracked`.

    `recompute_copy` makes the copy from the normalised rows, so that the next GEMM can keep those instead.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor,
        parameters: NormParameters,
        row_keys: Tensor | None,
        problem: launch.Problem,
        launcher: launch.Launcher,
        with_copy: bool,
        recompute_copy: Callable[[Tensor], Tensor] | None,
        *tracked: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        rounds = with_copy and branch.dtype != x.dtype
        out, copy, normalized, stats = launch.forward(
            launcher, problem, x, branch, parameters, row_keys, rounds, True
        )
        if problem.saves_output:
            saved = out if copy is None else copy
        else:
            saved = x if normalized is None else normalized
        ctx.save_for_backward(saved, stats, row_keys, *tracked[:1])
        passes_through = problem.skip_rule and row_keys is None and not with_copy and branch.dtype == x.dtype
        ctx.call = problem, launcher, None if tracked else parameters, x.dtype, branch.dtype, passes_through
        ctx.set_materialize_grads(False)
        if with_copy and copy is None:
            # An alias gets a gradient of its own, which the kernel adds as it reads.
            copy = out.detach()
        if recompute_copy is not None:
            assert copy is not None and normalized is not None
            set_origin(copy, recompute_copy, normalized)
        return out, copy

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_copy: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the native kernels have no second derivative; pass kernels='torch'")
        problem, launcher, parameters, dtype, branch_dtype, passes_through = ctx.call
        if problem.accumulate:
            (saved, stats, row_keys), (weight, bias, branch_bias) = ctx.saved_tensors, parameters
            totals = (
                weight.grad,
                None if bias is None else bias.grad,
                None if branch_bias is None else branch_bias.grad,
            )
        else:
            # Hooks on saved tensors may hand back other strides.
            saved, stats, row_keys, weight = ctx.saved_tensors
            saved, stats, weight = saved.contiguous(), stats.contiguous(), weight.contiguous()
            row_keys = None if row_keys is None else row_keys.contiguous()
            _, of_branch, *_, of_bias, of_branch_bias = ctx.needs_input_grad
            totals = (
                torch.empty_like(weight),
                torch.empty_like(weight) if of_bias else None,
                torch.empty_like(weight) if of_branch_bias else None,
            )
            branch_dtype = branch_dtype if of_branch else None
        grad_out = torch.zeros_like(saved, dtype=dtype) if grad_out is None else grad_out.contiguous()
        grad_copy = None if grad_copy is None else grad_copy.contiguous()
        wanted = None if passes_through else branch_dtype
        grad_x, grad_branch = launch.backward(
            launcher, problem, grad_out, grad_copy, saved, stats, weight, row_keys, wanted, totals
        )
        grads = grad_x, grad_out if passes_through else grad_branch, None, None, None, None, None, None
        return grads if problem.accumulate else grads + totals


apply_fused_norm = fast_apply(FusedNorm)
