"""Shows each message once for the whole job, and progress as a bar or as plain lines."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from rich.console import Console as RichConsole
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megadeep.checkpoint.files import named_failure
from megadeep.text import printable

_SECONDS_BETWEEN_LINES = 10


class Console:
    """Writes a rank's messages to its log and the screen. Only rank 0 prints them, except for errors."""

    def __init__(self, leads: bool) -> None:
        self.leads = leads
        self._out, self._err = sys.stdout, sys.stderr
        self._log: TextIO | None = None
        self._bar: Progress | None = None
        self._last_line = -float("inf")

    @contextmanager
    def diverting_chatter(self, log_file: Path) -> Iterator[None]:
        """Redirects all that libraries print, from Python or from C, to this rank's log file."""
        screen = self._out, self._err
        with ExitStack() as undo:
            with named_failure("write", log_file):
                log = open(log_file, "a", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
            undo.callback(_close, log)
            copies = {}
            for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
                assert stream is not None
                _flush(stream)
                copy = os.fdopen(os.dup(descriptor), "w", 1, stream.encoding, errors="replace")
                copies[descriptor] = copy
                undo.callback(_close, copy)
                undo.callback(os.dup2, copy.fileno(), descriptor)
                undo.callback(_flush, stream)
                os.dup2(log.fileno(), descriptor)
            # A notebook's streams have no file descriptor, so messages still go to them directly.
            self._out, self._err = (copies.get(_descriptor(stream), stream) for stream in screen)
            self._log = log
            try:
                with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__):
                    yield
            finally:
                self.close()
                self._log, (self._out, self._err) = None, screen

    @contextmanager
    def on_screen(self) -> Iterator[None]:
        """Lets `print` reach the screen again, while a user's own code runs."""
        with redirect_stdout(self._out), redirect_stderr(self._err):
            yield

    def log(self, text: str) -> None:
        if self._log is not None:
            _write(self._log, f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")

    def say(self, text: str) -> None:
        self.log(text)
        if self.leads:
            self._show(self._out, text)

    def warn(self, text: str) -> None:
        self.log(f"WARNING: {text}")
        if self.leads:
            self._show(self._err, f"WARNING: {text}")

    def error(self, text: str) -> None:
        self.log(text)
        self.close()
        self._show(self._err, f"megadeep: error: {text}")

    def progress(
        self, step: int, steps: int, loss: float, tokens_per_second: float, seconds_left: float
    ) -> None:
        if not self.leads:
            return
        left = timedelta(seconds=round(min(seconds_left, 1e10)))
        figures = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {left} left"
        if self._bar is None and self._out.isatty():
            columns = (
                TextColumn("step"),
                MofNCompleteColumn(),
                BarColumn(),
                TextColumn("{task.description}"),
            )
            terminal = RichConsole(
                file=self._out, width=os.get_terminal_size(self._out.fileno()).columns or 80
            )
            self._bar = Progress(
                *columns, console=terminal, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(figures, total=steps)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=figures)
        elif step == steps or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(f"step {step}/{steps}  {figures}")

    def close(self) -> None:
        bar, self._bar = self._bar, None
        with suppress(OSError):
            if bar is not None:
                bar.stop()
            sys.stdout.flush()

    def _show(self, stream: TextIO, text: str) -> None:
        text = printable(text)
        if (bar := self._bar) is not None and stream.isatty():
            with suppress(OSError):
                bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            _write(stream, text)


def _descriptor(stream: TextIO) -> int:
    try:
        return stream.fileno()
    except (OSError, AttributeError):
        return -1


def _flush(stream: TextIO) -> None:
    with suppress(OSError):
        stream.flush()


def _close(stream: TextIO) -> None:
    with suppress(OSError):
        stream.close()


def _write(stream: TextIO, line: str) -> None:
    with suppress(OSError):  # A closed pipe or terminal must not end a week-long run.
        stream.write(line + "\n")
        stream.flush()
