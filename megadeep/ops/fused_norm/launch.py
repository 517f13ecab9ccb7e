"""Allocates the op's outputs and hands tensors to a device's kernels, in the order of csrc/arguments.h.

Inputs are checked and contiguous, and parameters are fp32. A model calls this thousands of times a pass, so
every statement counts.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megadeep.ops.dropout import keep_threshold
from megadeep.ops.fp8.formulas import MULTIPLE, Rows
from megadeep.ops.fp8.handover import attach
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings

Tensors = tuple[Tensor | None, ...]
_NO_CAST = None, None
_DTYPE_CODES = {
    (torch.float32, torch.float32): 0,
    (torch.float32, torch.bfloat16): 1,
    (torch.float32, torch.float16): 2,
    (torch.bfloat16, torch.bfloat16): 3,
    (torch.float16, torch.float16): 4,
}


class Problem(NamedTuple):
    """Everything about a call but its tensors, as in csrc/problem.h. Forward and backward share it."""

    rows: int
    width: int
    dtypes: int
    skip_rule: bool
    rms: bool
    alpha: float
    eps: float
    dropout_site: int
    dropout_threshold: int
    dropout_scale: float
    narrow_saved: bool  # the normalised rows are saved in the branch's dtype
    saves_output: bool  # in their place; backward divides it by the weight
    accumulate: bool  # backward adds to the parameters' gradients

    @staticmethod
    def of(
        x: Tensor,
        branch_dtype: torch.dtype,
        settings: NormSettings,
        rate: float,
        site: int,
        accumulate: bool,
        saves_output: bool = False,
    ) -> "Problem":
        width, (skip_rule, rms, alpha, eps) = x.shape[-1], settings
        shape = x.numel() // width, width, _DTYPE_CODES[x.dtype, branch_dtype]
        dropout = site, keep_threshold(rate), 1 / (1 - rate)
        narrow_saved = accumulate and not skip_rule
        return Problem(*shape, skip_rule, rms, alpha, eps, *dropout, narrow_saved, saves_output, accumulate)


class Launcher(Protocol):
    """What the op needs of a device."""

    casts_norm_output: bool  # to FP8, as well as to the branch's dtype
    casts_norm_gradient: bool  # the branch's

    def norm_allocator(self, problem: Problem) -> Callable[..., Tensor]: ...
    def launch_norm(self, problem: Problem, tensors: Tensors) -> None: ...
    def launch_norm_backward(self, problem: Problem, tensors: Tensors) -> None: ...


def forward(
    launcher: Launcher,
    problem: Problem,
    x: Tensor,
    branch: Tensor,
    parameters: NormParameters,
    row_keys: Tensor | None,
    with_copy: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the stream, its copy, the normalised rows and the rows' statistics; None where not needed."""
    empty_like = launcher.norm_allocator(problem)
    saves_normalized = for_backward and not problem.skip_rule and not problem.saves_output
    outputs = (
        empty_like(x),
        empty_like(branch) if with_copy else None,
        empty_like(branch if problem.narrow_saved else x) if saves_normalized else None,
        parameters.weight.new_empty(2 * problem.rows) if for_backward else None,
    )
    cast = _cast_of(outputs[1], problem) if launcher.casts_norm_output else _NO_CAST
    launcher.launch_norm(problem, (row_keys, x, branch, *parameters, *outputs, *cast))
    return outputs


def backward(
    launcher: Launcher,
    problem: Problem,
    grad_out: Tensor,
    grad_copy: Tensor | None,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor,
    row_keys: Tensor | None,
    branch_dtype: torch.dtype | None,
    parameter_grads: Tensors,
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of x and branch, and writes those of weight, bias and branch_bias where given."""
    empty_like = launcher.norm_allocator(problem)
    grads = empty_like(grad_out), None if branch_dtype is None else empty_like(grad_out, dtype=branch_dtype)
    cast = _cast_of(grads[1], problem) if launcher.casts_norm_gradient else _NO_CAST
    tensors = (row_keys, grad_out, grad_copy, saved, stats, weight, *grads, *parameter_grads, *cast)
    launcher.launch_norm_backward(problem, tensors)
    return grads


def _cast_of(result: Tensor | None, problem: Problem) -> Tensors:
    """Room for a result's FP8 cast, which travels with it to the next GEMM."""
    if result is None:
        return _NO_CAST
    if problem.dtypes != _DTYPE_CODES[torch.float32, torch.bfloat16] or problem.width % MULTIPLE:
        raise ValueError(
            f"a cast to FP8 needs an fp32 stream, a bf16 branch and a multiple of {MULTIPLE} columns"
        )
    attach(result, rows := Rows.empty(result, problem.rows, problem.width))
    return rows
