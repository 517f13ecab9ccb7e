"""The graphs that take one micro-batch through a part and back, and the memory that they are tied to."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megadeep.graphs.part import Operands, Part
from megadeep.graphs.tape import Tape
from megadeep.model.watcher import Action, LayerWatcher
from megadeep.ops.compat import fast_apply
from megadeep.ops.deferral import catch_up
from megadeep.rules import StackName


class Slot:
    """A slot has a memory pool of its own, so the slots of a rank may take turns in any order."""

    def __init__(self, part: Part, operands: Operands, gradient: Tensor) -> None:
        """Replays read their operands, and the output's gradient, from copies of these samples."""
        self.part, self.operands, self.gradient = part, operands.clone(), gradient.clone()
        pool = torch.cuda.graph_pool_handle()
        self._forward, self._backward, self._weights = Tape(pool), Tape(pool), Tape(pool)
        self._actions: dict[int | None, Action | None] = {}  # the watcher's, by layer
        self._before_backward: Action | None = None

    @property
    def graphs(self) -> list[torch.cuda.CUDAGraph]:
        return [*self._forward.graphs, *self._backward.graphs, *self._weights.graphs]

    def capture(self) -> None:
        """Runs no kernel. Autograd must use this thread, as only the one that began a graph may end it."""
        part, deferral = self.part, self.part.stage.deferral

        def cut_backward(layer: int) -> None:
            self._backward.cut(layer)
            if part.defers_weights:
                deferral.run(self._weights.cut, layer)

        cutter = _Cutter(part.module.watcher, self._forward.cut, cut_backward)
        with part.watched_by(cutter), self._forward.capturing():
            output, leaves = part.forward(self.operands)
        collecting: Any = deferral.collecting() if part.defers_weights else nullcontext()
        with collecting as deferred, self._backward.capturing():
            output.backward(self.gradient)
        if part.defers_weights:
            with self._weights.capturing():
                catch_up(deferred)
        # Autograd's nodes remember their stream, so none may outlive the capture.
        self._output, self._gradients = output.detach(), [leaf.grad for leaf in leaves]

    def __call__(self, operands: Operands, when_free: Callable[[], None]) -> Tensor:
        """The part's output, for autograd. `when_free` follows the last work of the backward pass."""
        return _replayed(self, operands, when_free, *operands.streams)

    def forward(self, operands: Operands) -> Tensor:
        for static, given in zip(self.operands.tensors, operands.tensors, strict=True):
            if static.shape != given.shape:  # A copy might broadcast it.
                raise RuntimeError(f"{self.part} were captured on {static.shape}, but got {given.shape}")
            static.copy_(given)
        watcher, self._actions = self.part.module.watcher, {}
        for graph, layer in self._forward:
            graph.replay()
            if watcher is not None and layer is not None:
                self._actions[layer] = watcher.entering(self.part.stack, layer)
        last = self.part.module.numbers[-1]
        self._before_backward = None if watcher is None else watcher.leaving(self.part.stack, last)
        # Results are copied: a transfer may still read them when the next micro-batch takes the slot.
        return self._output.clone()

    def backward(self, gradient: Tensor) -> list[Tensor | None]:
        self.gradient.copy_(gradient)
        if self._before_backward:
            self._before_backward()
        for number, (graph, layer) in enumerate(self._backward):
            graph.replay()
            if self.part.defers_weights:
                self.part.stage.deferral.run(self._weights.graphs[number].replay)
            if action := self._actions.get(layer):
                action()
        return [None if each is None else each.clone() for each in self._gradients]


class _Cutter:
    """Takes a watcher's place in a capture, and cuts the graphs wherever that watcher may act."""

    def __init__(
        self, watcher: LayerWatcher | None, forward: Callable[[int], None], backward: Callable[[int], None]
    ) -> None:
        self.watcher, self.forward, self.backward = watcher, forward, backward

    def starts_bucket(self, stack: StackName, layer: int) -> bool:
        return self.watcher is not None and self.watcher.starts_bucket(stack, layer)

    def entering(self, stack: StackName, layer: int) -> Action | None:
        if not self.starts_bucket(stack, layer):
            return None
        self.forward(layer)
        return partial(self.backward, layer)

    def leaving(self, stack: StackName, layer: int) -> Action | None:
        return None


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slot: Slot, operands: Operands, when_free: Action, *streams: Tensor) -> Tensor:
        ctx.slot, ctx.when_free = slot, when_free
        return slot.forward(operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.slot.backward(gradient)
        ctx.slot.part.stage.deferral.run(ctx.when_free)
        return None, None, None, *gradients


_replayed = fast_apply(_Replayed)
