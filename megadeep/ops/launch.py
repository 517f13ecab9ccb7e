"""Allocates the op's outputs and hands tensors to the kernels, in the order of csrc/arguments.h.

Inputs are checked and contiguous, and parameters are fp32. A model calls this thousands of times a pass, so
every statement counts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.dropout import keep_threshold
from megadeep.ops.memory import empty

Settings = tuple[bool, bool, float, float, float, int]
"""skip_rule, rms, alpha, eps, dropout rate, dropout site."""

Problem = tuple[Any, ...]
"""Everything about a call but its tensors. Forward and backward share it."""

_NARROW_SAVED, _DIRECT = 10, 11
_MIN_RECYCLED_ELEMENTS = 1 << 20
_DTYPE_CODES = {
    (torch.float32, torch.float32): 0,
    (torch.float32, torch.bfloat16): 1,
    (torch.float32, torch.float16): 2,
    (torch.bfloat16, torch.bfloat16): 3,
    (torch.float16, torch.float16): 4,
}


def describe(x: Tensor, branch_dtype: torch.dtype, settings: Settings, direct: bool = False) -> Problem:
    """`direct` is for ops/direct.py: the normalised rows take the branch's dtype, and gradients add up."""
    skip_rule, rms, alpha, eps, rate, site = settings
    width = x.shape[-1]
    rows, dtypes = x.numel() // width, _DTYPE_CODES[x.dtype, branch_dtype]
    dropout = site, keep_threshold(rate), 1 / (1 - rate)
    return rows, width, dtypes, skip_rule, rms, alpha, eps, *dropout, direct and not skip_rule, direct


def forward(
    problem: Problem,
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    branch_bias: Tensor | None,
    row_keys: Tensor | None,
    with_copy: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the stream, its copy, the normalised rows and the rows' statistics; None where not needed."""
    rows, _, _, skip_rule = problem[:4]
    on_cpu = x.is_cpu
    empty_like = _allocator(problem, on_cpu)
    outputs = (
        empty_like(x),
        empty_like(branch) if with_copy else None,
        empty_like(branch if problem[_NARROW_SAVED] else x) if for_backward and not skip_rule else None,
        weight.new_empty(2 * rows) if for_backward else None,
    )
    tensors = (row_keys, x, branch, weight, bias, branch_bias, *outputs)

    device = x.device
    kernels = native.kernels_for(device)
    if on_cpu:
        kernels.forward(problem, tensors, torch.get_num_threads())
    else:
        with torch.cuda.device(device):
            kernels.forward(problem, tensors, torch.cuda.current_stream(device).cuda_stream)
    return outputs


def backward(
    problem: Problem,
    grad_out: Tensor,
    grad_copy: Tensor | None,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor,
    row_keys: Tensor | None,
    branch_dtype: torch.dtype | None,
    parameter_grads: tuple[Tensor | None, ...],
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of x and branch, and writes those of weight, bias and branch_bias where given."""
    rows, width = problem[:2]
    on_cpu = saved.is_cpu
    empty_like = _allocator(problem, on_cpu)
    grads = empty_like(grad_out), None if branch_dtype is None else empty_like(grad_out, dtype=branch_dtype)
    tensors = (row_keys, grad_out, grad_copy, saved, stats, weight, *grads, *parameter_grads)

    device = saved.device
    kernels = native.kernels_for(device)
    if on_cpu:
        kernels.backward(problem, tensors, torch.get_num_threads())
    else:
        workspace = weight.new_empty(kernels.workspace_floats(rows, width))
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            kernels.backward(problem, tensors, workspace.data_ptr(), stream)
    return grads


def _allocator(problem: Problem, on_cpu: bool) -> Callable[..., Tensor]:
    if on_cpu and problem[0] * problem[1] >= _MIN_RECYCLED_ELEMENTS:
        return partial(empty, recycled=True)
    return empty if on_cpu and problem[_DIRECT] else torch.empty_like
