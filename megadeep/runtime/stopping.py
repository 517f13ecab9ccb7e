"""Requests to save and stop that come as signals."""

import atexit
import os
import signal
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
INTERRUPTED_STATUS = 130


class StopRequest:
    """Remembers why the run should stop. The step loop reads it between steps."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._interrupted = False

    def listen(self) -> "StopRequest":
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        # A self-launch blocks them, so that one sent while this process was starting arrives now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        atexit.register(_ignore_stop_signals)
        return self

    def ask(self, reason: str) -> None:
        self.reason = self.reason or reason

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:  # A second Ctrl-C does not wait for the save.
                os._exit(INTERRUPTED_STATUS)
            self._interrupted = True
        self.ask(signal.Signals(number).name)


def _ignore_stop_signals() -> None:
    """Python drops its handlers as it exits, and a late signal would then turn a clean stop into a kill."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
