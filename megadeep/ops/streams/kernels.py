"""The op by the native kernels, with their buffers in the order of csrc/streams/call.h.

A layer saves its streams once, as they enter it, and each of its sublayers' updates. Backward recomputes the
rest from those, and adds to the parameters' `grad` itself.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from megadeep.ops.compat import fast_apply
from megadeep.ops.dropout import keep_threshold
from megadeep.ops.elementwise.launch import require
from megadeep.ops.fused_norm.launch import Tensors
from megadeep.ops.native import IS_BFLOAT16
from megadeep.ops.streams.formulas import Mixed, Mixing, StreamSettings, Trail, Write

_EARLIER_WRITES = 2  # kEarlierWrites
_NO_MIXING, _NO_HALF = 3 * (None,), 5 * (None,)


class Launcher(Protocol):
    """What the op needs of a device."""

    def allocator(self, elements: int) -> Callable[..., Tensor]: ...
    def launch_streams(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None: ...


def mix_streams(
    launcher: Launcher,
    x: Tensor,
    write: Write | None,
    read: Mixing | None,
    settings: StreamSettings,
    trail: Trail | None,
) -> Mixed:
    """`formulas.mix_streams` within a layer, whose first call only reads. Each takes the last one's trail."""
    call = _Call(launcher, x, write, read, settings)
    if not torch.is_grad_enabled():
        return Mixed(*call.forward(x, write and write.branch, None, None, None, None, None))
    streams, mixed = _apply(x, write and write.branch, call, trail)
    return Mixed(streams, mixed, call.hand_over_trail())


class _Call:
    """All that both passes know of one call. It outlives the forward pass, so it keeps no activations."""

    def __init__(
        self,
        launcher: Launcher,
        x: Tensor,
        write: Write | None,
        read: Mixing | None,
        settings: StreamSettings,
    ) -> None:
        rows, streams, width = x.shape
        require(x, (rows, streams, width), torch.float32)
        self.write, self.read, self.branch_bias = write and write.mixing, read, write and write.branch_bias
        self.row_keys: Tensor | None
        rate, self.row_keys, site = (write and write.dropout) or (0.0, None, 0)
        rms, alpha, eps, self.dtype = settings
        if write is not None:
            require(write.branch, (rows, width), self.dtype)
        dropout = site, keep_threshold(rate), 1 / (1 - rate)
        self.numbers = rows, streams, width, IS_BFLOAT16[self.dtype], rms, alpha, eps, *dropout
        self.launcher, self.empty, self.row_shape = launcher, launcher.allocator(x.numel()), (rows, width)
        self.trail: Trail | None = None

    def hand_over_trail(self) -> Trail | None:
        trail, self.trail = self.trail, None
        return trail

    def rows_like(self, x: Tensor) -> Tensor:
        return self.launcher.allocator(x.numel() // x.shape[1])(x, self.row_shape, self.dtype)

    def forward(self, x: Tensor, branch: Tensor | None, *for_backward: Tensor | None) -> tuple[Tensor, Any]:
        update, stats, normalized, read_stats, copy = for_backward
        out = None if self.write is None else self.empty(x)
        mixed = None if self.read is None else self.rows_like(x)
        halves = (
            *(self.write or _NO_MIXING),
            update,
            stats,
            *(self.read or _NO_MIXING),
            normalized,
            read_stats,
        )
        tensors = x, branch, self.branch_bias, self.row_keys, *halves, out, mixed, copy
        self.launcher.launch_streams("streams_forward", self.numbers, tensors)
        return x if out is None else out, mixed

    def totals(self) -> list[Tensor | None]:
        """The gradients to add to, in the order of `Gradient`. A frozen parameter has none."""
        (write, weight, bias), (read, *read_norm) = self.write or _NO_MIXING, self.read or _NO_MIXING
        parameters = weight, bias, self.branch_bias, *read_norm, write, read
        return [None if each is None else each.grad for each in parameters]


class _MixStreams(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, call: _Call, trail: Trail | None
    ) -> tuple[Tensor, Tensor | None]:
        write, read, (rows, streams, _) = call.write, call.read, x.shape
        update = stats = normalized = read_stats = copy = None
        if write is None:
            copy = None if call.dtype == x.dtype else call.empty(x, dtype=call.dtype)
            trail = Trail(x.detach() if copy is None else copy, ())
        else:
            assert trail is not None and branch is not None
            update = None if call.row_keys is None and call.branch_bias is None else call.rows_like(x)
            stats = None if write.weight is None else x.new_empty(2 * rows * streams)
            written = write, branch.detach() if update is None else update, stats
            trail = Trail(trail.entered, (*trail.writes, written))
        if read is not None and read.weight is not None:
            normalized, read_stats = call.rows_like(x), x.new_empty(2 * rows)
        outputs = call.forward(x, branch, update, stats, normalized, read_stats, copy)

        call.trail, ctx.call, ctx.mixings = trail, call, [mixing for mixing, _, _ in trail.writes]
        of_writes = (tensor for written in trail.writes for tensor in written[1:])
        needs_streams = read is not None or stats is not None
        ctx.save_for_backward(trail.entered if needs_streams else None, normalized, read_stats, *of_writes)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_mixed: Tensor | None) -> tuple[Tensor | None, ...]:
        call, (entered, normalized, read_stats, *of_writes) = ctx.call, ctx.saved_tensors
        halves = [(*mixing, *of_writes[2 * n : 2 * n + 2]) for n, mixing in enumerate(ctx.mixings)]
        *earlier, last = halves or [_NO_HALF]
        earlier += [_NO_HALF] * (_EARLIER_WRITES - len(earlier))
        grad_out, grad_mixed = grad_out.contiguous(), None if grad_mixed is None else grad_mixed.contiguous()
        grad_x = None if entered is None else call.empty(grad_out)  # A bare sum passes its gradient on.
        grad_branch = None if call.write is None else call.rows_like(grad_out)
        tensors = (
            *(entered, grad_out, grad_mixed, call.row_keys),
            *(tensor for half in earlier for tensor in half),
            *(*last, *(call.read or _NO_MIXING), normalized, read_stats),
            *(grad_x, grad_branch, *call.totals()),
        )
        call.launcher.launch_streams("streams_backward", call.numbers, tensors)
        return grad_out if grad_x is None else grad_x, grad_branch, None, None


_apply = fast_apply(_MixStreams)
