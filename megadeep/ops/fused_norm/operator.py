"""The kernels as PyTorch operators, for torch.compile and other tracers.

An operator cannot return None, so an output that is not needed is an empty tensor. Operators can be called
directly, and a compiler may change their inputs' strides, so they check and compact their inputs themselves.
"""

from typing import Any

import torch
from torch import Tensor

from megadeep.ops.backends import native_backend
from megadeep.ops.fused_norm import launch
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings


@torch.library.custom_op("megadeep::fused_norm", mutates_args=())
def fused_norm(
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    branch_bias: Tensor | None,
    row_keys: Tensor | None,
    skip_rule: bool,
    rms: bool,
    alpha: float,
    eps: float,
    rate: float,
    site: int,
    with_copy: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the stream, its copy, the normalised rows and the rows' statistics."""
    parameters = NormParameters(
        _compact(weight, x.shape[-1:], torch.float32, x),
        None if bias is None else _compact(bias, x.shape[-1:], torch.float32, x),
        None if branch_bias is None else _compact(branch_bias, x.shape[-1:], torch.float32, x),
    )
    out, copy, normalized, stats = launch.forward(
        native_backend(x.device),
        launch.Problem.of(x, branch.dtype, NormSettings(skip_rule, rms, alpha, eps), rate, site, False),
        x.contiguous(),
        _compact(branch, x.shape, branch.dtype, x),
        parameters,
        None if row_keys is None else _compact(row_keys, x.shape[:-1], torch.int64, x),
        with_copy,
        True,
    )
    return out, _or_empty(copy, branch), _or_empty(normalized, x), _or_empty(stats, weight)


@torch.library.custom_op("megadeep::fused_norm_backward", mutates_args=())
def fused_norm_backward(
    grad_out: Tensor,
    grad_copy: Tensor | None,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor,
    row_keys: Tensor | None,
    skip_rule: bool,
    rms: bool,
    alpha: float,
    eps: float,
    rate: float,
    site: int,
    branch_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, branch, weight, bias and branch_bias."""
    shape = saved.shape
    grad_weight, grad_bias, grad_branch_bias = (stats.new_empty(shape[-1]) for _ in range(3))
    grad_x, grad_branch = launch.backward(
        native_backend(saved.device),
        launch.Problem.of(saved, branch_dtype, NormSettings(skip_rule, rms, alpha, eps), rate, site, False),
        _compact(grad_out, shape, saved.dtype, saved),
        None if grad_copy is None else _compact(grad_copy, shape, branch_dtype, saved),
        saved.contiguous(),
        _compact(stats, (2 * shape[:-1].numel(),), torch.float32, saved),
        _compact(weight, shape[-1:], torch.float32, saved),
        None if row_keys is None else _compact(row_keys, shape[:-1], torch.int64, saved),
        branch_dtype,
        (grad_weight, grad_bias, grad_branch_bias),
    )
    assert grad_branch is not None
    return grad_x, grad_branch, grad_weight, grad_bias, grad_branch_bias


def _compact(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, beside: Tensor) -> Tensor:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != beside.device:
        raise ValueError(
            f"expected {dtype} {tuple(shape)} on {beside.device}, "
            f"but got {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor


@fused_norm.register_fake
def _forward_shapes(x: Tensor, branch: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _bias, _branch_bias, _row_keys, skip_rule, *_, with_copy = others
    return (
        x.new_empty(x.shape),
        branch.new_empty(x.shape if with_copy else 0),
        x.new_empty(0 if skip_rule else x.shape),
        weight.new_empty(2 * (x.numel() // x.shape[-1])),
    )


@fused_norm_backward.register_fake
def _backward_shapes(
    grad_out: Tensor, grad_copy: Tensor | None, saved: Tensor, stats: Tensor, weight: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    branch_dtype = others[-1]
    parameter_grads = [weight.new_empty(weight.shape) for _ in range(3)]
    return saved.new_empty(saved.shape), saved.new_empty(saved.shape, dtype=branch_dtype), *parameter_grads


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, branch, weight, bias, branch_bias, row_keys, *settings, with_copy = inputs
    _, _, normalized, stats = output
    skip_rule = settings[0]
    ctx.mark_non_differentiable(normalized, stats)
    ctx.save_for_backward(x if skip_rule else normalized, stats, weight, row_keys)
    ctx.call = settings, branch.dtype, with_copy
    ctx.present = (True, True, True, bias is not None, branch_bias is not None)


def _backward(ctx: Any, grad_out: Tensor, grad_copy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    settings, branch_dtype, with_copy = ctx.call
    arguments = (grad_out, grad_copy if with_copy else None, *ctx.saved_tensors, *settings, branch_dtype)
    grads = fused_norm_backward(*arguments)
    of_tensors = [grad if present else None for grad, present in zip(grads, ctx.present, strict=True)]
    return *of_tensors, None, *(None for _ in settings), None


fused_norm.register_autograd(_backward, setup_context=_save_for_backward)
