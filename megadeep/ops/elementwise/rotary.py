"""Rotary positions in place on the packed q, k and v. Backward turns and packs their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megadeep.ops.attention import Heads
from megadeep.ops.compat import fast_apply
from megadeep.ops.elementwise.launch import Launcher, bias_buffers, require, row_groups
from megadeep.ops.native import IS_BFLOAT16
from megadeep.ops.rotary import Rotation


class _Rotated(torch.autograd.Function):
    """Applies rotary positions in place, for an attention that reads the packed rows."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, rotation: Rotation, launcher: Launcher) -> Tensor:
        ctx.call = launcher, heads, rotation
        _turn(launcher, qkv, _views(qkv, heads, len(qkv) // len(rotation.cos)), heads, rotation)
        ctx.mark_dirty(qkv)
        return qkv

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        launcher, heads, rotation = ctx.call
        grads = _views(grad.contiguous(), heads, len(grad) // len(rotation.cos))
        return _pack(launcher, grads, heads, rotation, None), None, None, None


class _Unpacked(torch.autograd.Function):
    """Splits the packed rows into queries, keys and values, each [batch, heads, length, width].

    The rotation is optional. So is the projection's bias, which comes in a tuple to get no autograd node.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        heads: Heads,
        batch: int,
        rotation: Rotation | None,
        bias: tuple[Any],
        launcher: Launcher,
    ) -> tuple[Tensor, ...]:
        ctx.call = launcher, heads, rotation, *bias
        views = _views(qkv, heads, batch)
        if rotation is not None:
            _turn(launcher, qkv, views, heads, rotation)
        return views

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        launcher, heads, rotation, bias = ctx.call
        dense = [grad if grad.stride(3) == 1 else grad.contiguous() for grad in grads]
        packed = _pack(launcher, dense, heads, rotation, None if bias is None else bias.main_grad)
        return packed, None, None, None, None, None


# Both overwrite `qkv`, so nothing else may read it or have saved it.
rotated = fast_apply(_Rotated)
unpacked = fast_apply(_Unpacked)


def _views(qkv: Tensor, heads: Heads, batch: int) -> tuple[Tensor, ...]:
    (queries, keys, width), length = heads, len(qkv) // batch
    require(qkv, (batch * length, (queries + 2 * keys) * width), qkv.dtype)
    by_head = qkv.view(batch, length, queries + 2 * keys, width).transpose(1, 2)
    return tuple(by_head.split_with_sizes([queries, keys, keys], dim=1))


def _turn(launcher: Launcher, qkv: Tensor, views: Sequence[Tensor], heads: Heads, rotation: Rotation) -> None:
    numbers = _numbers(views, heads, rotation, inverse=False)
    launcher.launch("rotary", numbers, (views[0], views[1], None, *rotation, qkv, None, None))


def _pack(
    launcher: Launcher,
    grads: Sequence[Tensor],
    heads: Heads,
    rotation: Rotation | None,
    of_bias: Tensor | None,
) -> Tensor:
    rows, groups, *_ = numbers = _numbers(grads, heads, rotation, inverse=True)
    packed = launcher.empty(grads[0], (rows, (heads.queries + 2 * heads.keys) * heads.width))
    bias = bias_buffers(launcher, of_bias, groups, packed.shape[1])
    launcher.launch("rotary", numbers, (*grads, *(rotation or (None, None)), packed, *bias))
    return packed


def _numbers(
    sources: Sequence[Tensor], heads: Heads, rotation: Rotation | None, inverse: bool
) -> tuple[int, ...]:
    """Returns the integer arguments of `Rotary` in csrc/elementwise.h.

    Autograd has given the gradients the shapes and the dtype of the views.
    """
    q, k, v = sources
    batch, _, length, width = q.shape
    if rotation is not None:
        if width % 2:
            raise ValueError(f"rotary positions need heads of even width, not {width}")
        require(rotation.cos, (length, 1, width // 2), torch.float32)
        require(rotation.sin, (length, 1, width // 2), torch.float32)
    rows, strides = batch * length, (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
    return rows, row_groups(rows), IS_BFLOAT16[q.dtype], length, *heads, inverse, *strides
