"""Turns signals such as SIGTERM into a request to save and stop."""

import atexit
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
INTERRUPTED_STATUS = 130


class StopRequest:
    """Remembers why the run should stop. The step loop reads it between steps."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.was_signalled = False
        self._interrupted = False
        self._owns_process = False

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        """Handles the stop signals during the block, and then restores the user's handlers.

        Outside the main thread it does nothing, since Python allows handlers only there.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = self._take_signals() if in_main_thread else {}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def listen(self) -> "StopRequest":
        """Handles the stop signals for the rest of the process's life."""
        self._owns_process = True
        self._take_signals()
        # `supervise` starts ranks with the signals blocked. One that was sent during start-up arrives now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        atexit.register(_ignore_stop_signals)
        return self

    def ask(self, reason: str) -> None:
        self.reason = self.reason or reason

    def _take_signals(self) -> dict[signal.Signals, Any]:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in STOP_SIGNALS if number != signal.SIGHUP or not under_nohup]
        return {number: signal.signal(number, self._on_signal) for number in numbers}

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:  # A second Ctrl-C does not wait for the save.
                if self._owns_process:
                    os._exit(INTERRUPTED_STATUS)
                raise KeyboardInterrupt
            self._interrupted = True
        self.was_signalled = True
        self.ask(signal.Signals(number).name)


def _ignore_stop_signals() -> None:
    """Ignores the stop signals at exit. Python drops its handlers then, so a late signal would kill us."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
