"""Fetching ahead of the step."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Yields `fetch(i)` for i in `range(first, stop)`, computed up to `depth` ahead in a background thread.

    An exception from `fetch(i)` is raised where its result would have been yielded, and ends the iteration.
    """

    def __init__(self, fetch: Callable[[int], T], first: int, stop: int, depth: int = 2) -> None:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        self._fetch = fetch
        self._numbers = iter(range(first, stop))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="megadeep-prefetch")
        self._ahead: deque[Future[T]] = deque()
        self._dropped: list[Future[T]] = []
        self._request(depth)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            if not self._ahead:
                raise StopIteration
            result = self._ahead.popleft().result()
        except BaseException:
            self.close()
            raise
        self._request(1)
        return result

    def settle(self) -> None:
        """Waits until no fetch is in progress, also after `close`."""
        wait([future for future in (*self._ahead, *self._dropped) if not future.cancelled()])

    def failure_ahead(self) -> BaseException | None:
        """Returns the exception of the next fetch, if that has already failed."""
        return self._ahead[0].exception() if self._ahead and self._ahead[0].done() else None

    def close(self) -> None:
        """Drops what was fetched ahead. It does not wait for a fetch in progress, which may be stuck."""
        self._dropped += [future for future in self._ahead if not future.cancel() and not future.done()]
        self._ahead.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _request(self, count: int) -> None:
        self._ahead.extend(
            self._thread.submit(self._fetch, number) for number in islice(self._numbers, count)
        )
