"""Allocates the op's outputs and hands addresses to the kernels, in the order of csrc/problem.h.

Inputs are checked and contiguous, and parameters are fp32. A model calls this thousands of times a pass, so
every statement counts.
"""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.dropout import keep_threshold

Settings = tuple[bool, bool, float, float, float, int]
"""skip_rule, rms, alpha, eps, dropout rate, dropout site."""

DTYPE_CODES = {
    (torch.float32, torch.float32): 0,
    (torch.float32, torch.bfloat16): 1,
    (torch.float32, torch.float16): 2,
    (torch.bfloat16, torch.bfloat16): 3,
    (torch.float16, torch.float16): 4,
}


def forward(
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    branch_bias: Tensor | None,
    row_keys: Tensor | None,
    settings: Settings,
    with_copy: bool,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the stream, its copy, the normalised rows and the rows' statistics; None where not needed."""
    skip_rule = settings[0]
    problem = _problem(x, branch.dtype, row_keys, settings)
    out = torch.empty_like(x)
    copy = torch.empty_like(branch) if with_copy else None
    normalized = torch.empty_like(x) if for_backward and not skip_rule else None
    stats = weight.new_empty(problem[0], 2) if for_backward else None
    addresses = _addresses(x, branch, weight, bias, branch_bias, out, copy, normalized, stats)

    device = x.device
    kernels = native.kernels_for(device)
    if x.is_cpu:
        kernels.forward(problem, addresses, torch.get_num_threads())
    else:
        with torch.cuda.device(device):
            kernels.forward(problem, addresses, torch.cuda.current_stream(device).cuda_stream)
    return out, copy, normalized, stats


def backward(
    grad_out: Tensor,
    grad_copy: Tensor | None,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor,
    row_keys: Tensor | None,
    settings: Settings,
    branch_dtype: torch.dtype,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, branch, weight, bias and branch_bias. `wanted` is for the three optional ones."""
    wants_branch, wants_bias, wants_branch_bias = wanted
    problem = _problem(saved, branch_dtype, row_keys, settings)
    grads = (
        torch.empty_like(saved),
        torch.empty_like(saved, dtype=branch_dtype) if wants_branch else None,
        torch.empty_like(weight),
        torch.empty_like(weight) if wants_bias else None,
        torch.empty_like(weight) if wants_branch_bias else None,
    )
    addresses = _addresses(grad_out, grad_copy, saved, stats, weight, *grads)

    device = saved.device
    kernels = native.kernels_for(device)
    if saved.is_cpu:
        kernels.backward(problem, addresses, torch.get_num_threads())
    else:
        workspace = weight.new_empty(kernels.workspace_floats(*problem[:2]))
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            kernels.backward(problem, addresses, workspace.data_ptr(), stream)
    return grads


def _problem(
    x: Tensor, branch_dtype: torch.dtype, row_keys: Tensor | None, settings: Settings
) -> tuple[Any, ...]:
    skip_rule, rms, alpha, eps, rate, site = settings
    width = x.shape[-1]
    shape = (x.numel() // width, width, DTYPE_CODES[x.dtype, branch_dtype], skip_rule, rms, alpha, eps)
    if row_keys is None:
        return (*shape, 0, 0, 0, 1.0)
    return (*shape, row_keys.data_ptr(), site, keep_threshold(rate), 1 / (1 - rate))


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
