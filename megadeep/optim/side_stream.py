"""Running transfers, and the kernels between them, beside the passes."""

from collections import deque
from collections.abc import Callable, Iterator

import torch

Wait = Callable[[], object]  # ends a transfer; on a GPU it holds the current stream, not the host
Job = Iterator[Wait]  # It yields where it must wait, and goes on afterwards.


class SideStream:
    """Runs jobs in the order in which they come. Each starts after all that the passes have launched."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._begun: deque[tuple[Wait, Job]] = deque()
        self._last: Wait = _nothing

    def run(self, job: Job) -> Wait:
        """On a GPU it launches the whole job. A CPU runs it up to its first wait, and the rest in ours."""
        if self._stream is None:
            if (first := next(job, None)) is not None:
                self._begun.append((first, job))
            return self.join
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for wait in job:
                wait()
        self._last = self._stream.record_event().wait
        return self._last

    def join(self) -> None:
        """Waits for all jobs so far."""
        self._last()
        self._last = _nothing
        while self._begun:
            first, job = self._begun.popleft()
            first()
            for wait in job:
                wait()


def _nothing() -> None:
    pass
