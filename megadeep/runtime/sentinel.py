"""A tiny process that kills a rank which has frozen. On a host with no other rank, nothing else would.

This file is also that process's script, so it imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def watching(patience: float | None) -> Iterator[Callable[[], None]]:
    """Yields a function that this process must call every `patience` seconds, or be killed.

    If `patience` is None, no sentinel is started.
    """
    if patience is None:
        yield lambda: None
        return
    listening, speaking = os.pipe()
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(patience)]
    subprocess.run(command, stdin=listening, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os.close(listening)
    os.set_blocking(speaking, False)

    def reassure() -> None:
        with suppress(OSError):
            os.write(speaking, b".")

    try:
        yield reassure
    finally:
        os.close(speaking)


def _watch(rank_process: int, patience: float) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # DeepSpeed's launcher would wait for a rank's child before it signals the rank.
        return
    silent_seconds = 0
    while silent_seconds < patience:
        silent_seconds += 1
        if select.select([sys.stdin], [], [], 1)[0]:
            if not os.read(sys.stdin.fileno(), 4096):
                return
            silent_seconds = 0
    os.kill(rank_process, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
