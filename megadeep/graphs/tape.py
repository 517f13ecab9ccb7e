"""One pass as a row of CUDA graphs, cut where the host has something to do between two layers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from megadeep.ops import compat


class Tape:
    """The CUDA graphs of one pass. They share `pool`, so they must replay in the order of their capture."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.cuts: list[int] = []  # the layer at which each graph but the last ends

    def __iter__(self) -> Iterator[tuple[torch.cuda.CUDAGraph, int | None]]:
        return zip(self.graphs, [*self.cuts, None], strict=True)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Records what this thread launches on the current stream, which must not be the default one.

        `torch.cuda.graph` would wait for the device and empty the allocator's cache for each graph.
        """
        self._begin()
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # It would only say that there was an earlier error.
                self._end()
            raise
        self._end()

    def cut(self, layer: int) -> None:
        self._end()
        self.cuts.append(layer)
        self._begin()

    def _begin(self) -> None:
        self.graphs.append(torch.cuda.CUDAGraph())
        # By default, NCCL's watchdog or a save's thread would spoil the capture by asking about an event.
        self.graphs[-1].capture_begin(pool=self.pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as after a cut at the end
                self.graphs[-1].capture_end()
        except RuntimeError:
            compat.abandon_capture(self.graphs[-1], self.pool)
            raise
