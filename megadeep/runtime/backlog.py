"""Runs slow work, such as writing to a shared disk, in the background so that it delays no step."""

from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any


class Backlog:
    """Runs jobs in order, in a thread of its own. A job's exception is raised by a later `add` or `wait`."""

    def __init__(self, name: str) -> None:
        self._thread = futures.ThreadPoolExecutor(1, name)
        self._jobs: deque[futures.Future[None]] = deque()

    def add(self, job: Callable[..., None], *arguments: Any) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        self._jobs.append(self._thread.submit(job, *arguments))

    def wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def settle(self, seconds: float) -> None:
        """Waits up to `seconds` for the jobs, and ignores their errors. It is for a run that is failing."""
        futures.wait(self._jobs, seconds)

    def close(self) -> None:
        self._thread.shutdown()
