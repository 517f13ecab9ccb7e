"""Work on a store that may be slow or down. It never holds up a step, nor the end of the process."""

import threading
import time
from collections.abc import Callable
from typing import Any

_FIRST_PAUSE, _LONGEST_PAUSE, SECONDS_BETWEEN_WARNINGS = 1, 15, 300


class Retrying:
    """Calls a function in a thread until it succeeds, or is abandoned."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: Exception | None = None  # the latest, while it keeps failing
        self.failing_since: float | None = None
        self.has_news = False  # set when the user should hear of `error`
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[work], name="megadeep-mirror", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    def abandon(self) -> None:
        """An attempt that has begun goes on."""
        self._abandoned.set()

    def _run(self, work: Callable[[], Any]) -> None:
        pause, told = _FIRST_PAUSE, -float("inf")
        while not self._abandoned.is_set():
            try:
                self.result, self.error, self.failing_since = work(), None, None
                return
            except Exception as error:
                self.error, now = error, time.monotonic()
                self.failing_since = self.failing_since or now
                if now - told >= SECONDS_BETWEEN_WARNINGS:
                    self.has_news, told = True, now
            self._abandoned.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
