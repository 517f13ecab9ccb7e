"""Signals in the commands that write files."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `SystemExit`, so that a job that its scheduler ends removes its partial files."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
