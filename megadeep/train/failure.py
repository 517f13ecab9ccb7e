"""One rank's failure ends all ranks, and only the first failure is shown: the rest are its echoes."""

import os
import socket
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from megadeep.errors import ReportedError
from megadeep.parallel.world import World
from megadeep.train.console import Console

_POLL_SECONDS = 0.5
_STATUS_PREFIX = "exit status "


class FailureReporter:
    """The first rank to fail creates a notice in the run folder, which every rank watches for.

    A peer that waits in an NCCL collective would not notice otherwise.
    """

    def __init__(self, console: Console, rank: int) -> None:
        self.console, self.rank = console, rank
        self.notice: Path | None = None
        self._ending = threading.Lock()

    def watch(self, notice: Path) -> None:
        self.notice = notice
        threading.Thread(
            target=self._follow_notice, args=(notice,), name="failure watchdog", daemon=True
        ).start()

    def fail(self, error: Exception, world: World | None) -> NoReturn:
        self._ending.acquire()
        status = error.exit_status if isinstance(error, ReportedError) else 1
        if isinstance(error, ReportedError):
            message = str(error)
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            message = f"rank {self.rank} on {socket.gethostname()} failed:\n{trace}"
        if world is not None and isinstance(error, ReportedError) and error.known_to_all_ranks:
            if world.leads:
                self.console.error(message)
            with suppress(RuntimeError):  # An early exit would have the launcher end rank 0 before it speaks.
                world.barrier()
        elif self._claim(message, status):
            self.console.error(message)
        else:
            self.console.log(message)
            status = self._first_status()
        self._exit(status)

    def _claim(self, message: str, status: int) -> bool:
        if self.notice is not None:
            try:
                with open(self.notice, "x", encoding="utf-8", errors="replace") as file:
                    file.write(f"{_STATUS_PREFIX}{status}\n{message}\n")
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True

    def _follow_notice(self, notice: Path) -> None:
        while not os.path.exists(notice):
            time.sleep(_POLL_SECONDS)
        self._ending.acquire()
        self._exit(self._first_status())

    def _first_status(self) -> int:
        with suppress(OSError, ValueError):
            assert self.notice is not None
            return int(
                self.notice.read_text(encoding="utf-8").partition("\n")[0].removeprefix(_STATUS_PREFIX)
            )
        return 1

    def _exit(self, status: int) -> NoReturn:
        self.console.close()
        os._exit(status)  # A normal exit would wait for threads and peers that never finish.
