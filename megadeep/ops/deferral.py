"""Putting off the GEMMs of the weights' gradients, which no other pipeline stage waits for."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

Deferred = deque[Callable[[], object]]


class Deferral:
    """Decides whether a stage computes its weight gradients at once or queues them.

    It is not thread-local, because autograd runs a GPU's backward pass in a thread of its own.
    """

    def __init__(self) -> None:
        self._queue: Deferred | None = None

    def run(self, work: Callable[..., object], *arguments: Any) -> None:
        """Runs `work` now or, within `collecting`, after all that has been put off so far."""
        if self._queue is None:
            work(*arguments)
        else:
            self._queue.append(partial(work, *arguments))

    @contextmanager
    def collecting(self) -> Iterator[Deferred]:
        """Yields what a backward pass within it puts off, for `catch_up`."""
        self._queue = deque()
        try:
            yield self._queue
        finally:
            self._queue = None


@torch.no_grad()
def catch_up(deferred: Deferred) -> None:
    """Runs the deferred work. Each GEMM's operands are freed as soon as it has been launched."""
    while deferred:
        deferred.popleft()()


def for_gradient_of(weight: Any, work: Callable[..., object], *arguments: Any) -> None:
    """Runs `work`, through the weight's `deferral` if it has one. Nothing may overwrite `arguments` later."""
    getattr(weight, "deferral", _NEVER).run(work, *arguments)


_NEVER = Deferral()
