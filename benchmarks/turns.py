"""Several training jobs that take turns on the machine: all but one are suspended at any time."""

import os
import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.runs import logged

_PATIENCE_SECONDS = 1200


@dataclass
class Contender:
    name: str
    folder: Path  # where it writes metrics.jsonl
    commands: Sequence[tuple[list[str], dict[str, str]]]  # each with its environment variables
    seconds: list[float] = field(default_factory=list)
    _processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        low, _, high = statistics.quantiles(self.seconds, n=4)
        return f"{self.median:.3f} ({low:.3f}-{high:.3f})"

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "output", "ab") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            self._processes = [
                subprocess.Popen(c, env=os.environ | env, **options) for c, env in self.commands
            ]

    def run(self, steps: int) -> list[float]:
        """The step that the suspension cut in two does not count."""
        first, deadline = self._steps() + 1, time.monotonic() + _PATIENCE_SECONDS
        self.signal(signal.SIGCONT)
        while self._steps() < first + steps:
            if time.monotonic() > deadline or any(process.poll() is not None for process in self._processes):
                raise RuntimeError(f"{self.name} failed:\n{(self.folder / 'output').read_text()[-3000:]}")
            time.sleep(0.05)
        self.signal(signal.SIGSTOP)
        return [line["step_seconds"] for line in logged(self.folder)[first : first + steps]]

    def signal(self, number: int) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def wait(self) -> None:
        for process in self._processes:
            process.wait()

    def _steps(self) -> int:
        path = self.folder / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0


@contextmanager
def warmed_up(contenders: Sequence[Contender]) -> Iterator[None]:
    for stop in (signal.SIGTERM, signal.SIGHUP):  # Unwinding ends the contenders, which never finish.
        signal.signal(stop, signal.default_int_handler)
    try:
        for contender in contenders:
            contender.start()
            contender.run(1)
        yield
    finally:
        for contender in contenders:
            contender.signal(signal.SIGKILL)
            contender.wait()


def take_turns(contenders: Sequence[Contender], rounds: int, steps: int, resident: bool = True) -> None:
    """Unless all can stay `resident` in memory, each turn is a fresh start."""
    if not resident:
        for contender in list(contenders) * rounds:
            shutil.rmtree(contender.folder, ignore_errors=True)
            take_turns([contender], 1, steps)
        return
    with warmed_up(contenders):
        for _ in range(rounds):
            for contender in contenders:
                contender.seconds += contender.run(steps)
