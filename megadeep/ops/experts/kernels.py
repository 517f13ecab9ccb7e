"""`Routing` by the native kernels, with their buffers in the order of csrc/experts/call.h.

They trust `places` and the chosen experts, which only `route` and the all-to-all's plan make.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from megadeep.ops.elementwise.launch import require
from megadeep.ops.experts.routing import Routes, Routing, RoutingSettings
from megadeep.ops.fused_norm.launch import Tensors
from megadeep.ops.native import IS_BFLOAT16

_CHUNK_TOKENS = 32  # kChunkTokens
_MOST_EXPERTS = 1024  # kMostExperts
_MOST_ROWS = 2**31 - 1  # Places are int32.


class Launcher(Protocol):
    """What these kernels need of a device."""

    def allocator(self, elements: int) -> Callable[..., Tensor]: ...
    def launch(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None: ...


class NativeRouting(Routing):
    """On a GPU, `route` is three launches and each other step is one. None waits for the device."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def route(
        self,
        logits: Tensor,
        balance: Tensor,
        settings: RoutingSettings,
        counted: Tensor | None,
        loads: Tensor | None,
    ) -> Routes:
        numbers, (tokens, count) = _gating(logits, settings), logits.shape
        require(balance, (count,), torch.float32)
        if loads is None or counted is None:
            loads = counted = None
        else:
            require(counted, (tokens,), torch.bool)
            require(loads, (count,), torch.int64)
        ends, shape = logits.new_empty(count, dtype=torch.int32), (tokens, settings.active)
        routes = Routes(ends.new_empty(shape), logits.new_empty(shape), ends.new_empty(shape), ends)
        counts = ends.new_empty(count * (1 + -(-tokens // _CHUNK_TOKENS)))
        self.launcher.launch("route", numbers, (logits, balance, counted, loads, *routes, counts))
        return routes

    def logits_gradient(
        self, logits: Tensor, routes: Routes, of_gates: Tensor, settings: RoutingSettings
    ) -> Tensor:
        numbers, shape = _gating(logits, settings), (logits.shape[0], settings.active)
        require(routes.experts, shape, torch.int32)
        require(routes.gates, shape, torch.float32)
        require(of_gates, shape, torch.float32)
        of_logits = self._empty(logits, *logits.shape)
        tensors = logits, routes.experts, routes.gates, of_gates, of_logits
        self.launcher.launch("logits_gradient", numbers, tensors)
        return of_logits

    def scatter(self, x: Tensor, places: Tensor) -> Tensor:
        tokens, active, width, _ = numbers = _moving(x, places)
        x = x.contiguous()  # A user's residual rule may hand a sublayer any view.
        require(x, (tokens, width), x.dtype)
        rows = self._empty(x, tokens * active, width)
        self.launcher.launch("scatter", numbers, (x, places, rows))
        return rows

    def gather(self, rows: Tensor, places: Tensor, gates: Tensor | None, onto: Tensor | None) -> Tensor:
        tokens, active, width, _ = numbers = _moving(rows, places)
        require(rows, (tokens * active, width), rows.dtype)
        if gates is not None:
            require(gates, (tokens, active), torch.float32)
        if onto is not None:
            require(onto, (tokens, width), rows.dtype)
        out = self._empty(rows, tokens, width)
        self.launcher.launch("gather", numbers, (rows, places, gates, onto, out))
        return out

    def gather_gradients(self, grad: Tensor, rows: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
        tokens, active, width, _ = numbers = _moving(rows, routes.places)
        require(grad, (tokens, width), rows.dtype)
        require(rows, (tokens * active, width), rows.dtype)
        require(routes.gates, (tokens, active), torch.float32)
        of_rows, of_gates = self._empty(rows, *rows.shape), torch.empty_like(routes.gates)
        tensors = grad, rows, routes.places, routes.gates, of_rows, of_gates
        self.launcher.launch("gather_gradients", numbers, tensors)
        return of_rows, of_gates

    def add_used(self, totals: Tensor, terms: Tensor, ends: Tensor) -> None:
        require(totals, (len(ends), *totals.shape[1:]), torch.float32)
        require(terms, totals.shape, torch.bfloat16)
        require(ends, ends.shape[:1], torch.int32)
        self.launcher.launch("add_used", (len(ends), totals.shape[1:].numel()), (terms, ends, totals))

    def _empty(self, like: Tensor, rows: int, width: int) -> Tensor:
        return self.launcher.allocator(rows * width)(like, (rows, width))


def _gating(logits: Tensor, settings: RoutingSettings) -> tuple[float, ...]:
    """The fields of `Gating`."""
    tokens, count = logits.shape
    require(logits, (tokens, count), torch.float32)
    if not 1 <= settings.active <= count <= _MOST_EXPERTS or tokens * settings.active > _MOST_ROWS:
        raise ValueError(f"the kernel cannot route {tokens} tokens to {settings.active} of {count} experts")
    return tokens, count, *settings


def _moving(rows: Tensor, places: Tensor) -> tuple[int, int, int, bool]:
    """The fields of `Rows`."""
    tokens, active = places.shape
    require(places, (tokens, active), torch.int32)
    return tokens, active, rows.shape[1], IS_BFLOAT16[rows.dtype]
