"""One rank's failure ends all ranks, and only the first failure is shown: the rest are its echoes."""

import os
import re
import socket
import threading
import time
import traceback
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from megadeep.config.training import RunConfig
from megadeep.errors import ReportedError, RunError
from megadeep.parallel.world import World
from megadeep.runtime import stacks
from megadeep.runtime.console import Console
from megadeep.runtime.heartbeat import Heartbeat
from megadeep.runtime.launch import Launch

_POLL_SECONDS = 0.5
_STATUS_PREFIX = "exit status "
_BROKEN_LINK = re.compile("by peer|broken pipe|gloo/transport|NCCL", re.IGNORECASE)


class FailureReporter:
    """The first rank to fail creates a notice in the run folder, which every rank watches for.

    A peer that waits in an NCCL collective would not notice otherwise.
    """

    def __init__(self, console: Console, rank: int) -> None:
        self.console, self.rank = console, rank
        self.notice: Path | None = None
        self._ending = threading.Lock()
        self._heartbeat: Heartbeat | None = None

    def guard(self, config: RunConfig, launch: Launch, world: World, hosts: Sequence[str]) -> Heartbeat:
        """From now on, a silent rank or a stalled job is a failure."""
        self._heartbeat = Heartbeat(config, launch, hosts, world.on_leader(lambda: uuid.uuid4().hex))
        self._heartbeat.start(self._fail_waiting)
        return self._heartbeat

    def _fail_waiting(self, trouble: str) -> NoReturn:
        others = f"\nEach rank's stacks are in its log in {self.notice.parent}" if self.notice else ""
        self.fail(RunError(f"{trouble}\nrank {self.rank} was at:\n{stacks.main_thread()}{others}"), None)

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
            message = f"{self._lost_peer(error)}rank {self.rank} on {socket.gethostname()} failed:\n{trace}"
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

    def _lost_peer(self, error: Exception) -> str:
        explained = self.notice is not None and os.path.exists(self.notice)
        if explained or self._heartbeat is None or not _BROKEN_LINK.search(str(error)):
            return ""
        return f"{silent}, so " if (silent := self._heartbeat.find_silent()) else ""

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
        self.console.log(f"ending with status {status}; the stacks of this rank:\n{stacks.all_threads()}")
        self.console.close()
        os._exit(status)  # A normal exit would wait for threads and peers that never finish.
