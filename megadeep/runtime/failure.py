"""Ends all ranks when one fails. Only the first failure is shown, since it causes the others."""

import os
import re
import socket
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch

from megadeep.config.training import RunConfig
from megadeep.errors import ReportedError, RunError
from megadeep.runtime import stacks
from megadeep.runtime.console import Console
from megadeep.runtime.heartbeat import Heartbeat
from megadeep.runtime.launch import Launch
from megadeep.world import World

_STATUS_PREFIX = "exit status "
_BROKEN_LINK = re.compile("by peer|broken pipe|gloo/transport|NCCL", re.IGNORECASE)


class FailureReporter:
    """Reports a job's first failure, and tells the other ranks: one that waits in NCCL would not notice.

    The first rank to fail is the one that creates the notice, a file in the run folder.
    """

    def __init__(self, console: Console, launch: Launch, report: Callable[[str], None], raises: bool) -> None:
        self.console, self.launch, self.report, self.raises = console, launch, report, raises
        self.notice: Path | None = None
        self._failing = threading.Lock()  # never released: a process fails once
        self._heartbeat: Heartbeat | None = None

    @contextmanager
    def guarding(self, config: RunConfig, world: World, hosts: Sequence[str]) -> Iterator[Heartbeat]:
        """Runs the heartbeat, which ends this process if a rank fails or goes silent, or the job stalls."""
        self._heartbeat = Heartbeat(config, self.launch, hosts, world.on_leader(lambda: uuid.uuid4().hex))
        with self._heartbeat.beating(self.end_job, self._follow):
            yield self._heartbeat

    def fail(self, error: BaseException, world: World | None) -> NoReturn:
        """Reports the working thread's exception, and then raises it or ends the process."""
        self._failing.acquire()
        error = self._explained(error)
        alone, reported = self.launch.size == 1, isinstance(error, ReportedError)
        if alone and (not isinstance(error, Exception) or (reported and self.notice is None)):
            raise error
        message, status = self._describe(error)
        if world is not None and (alone or getattr(error, "known_to_all_ranks", False)):
            if world.leads:
                self._claim(message, status)
                (self.console.log if self.raises else self.report)(message)
            with suppress(RuntimeError):  # An early exit would have the launcher end rank 0 before it speaks.
                world.barrier()
        else:
            status = self._tell_the_others(message, status)
        if self.raises:
            raise error
        self._exit(status)

    def end_job(self, trouble: str) -> NoReturn:
        """Reports a hang and exits the process, since no exception can be raised in a stuck thread."""
        if not self._failing.acquire(timeout=20):
            self._exit(1)
        others = f"\nEach rank's stacks are in its log in {self.notice.parent}" if self.notice else ""
        message = f"{trouble}\nrank {self.launch.rank} was at:\n{stacks.main_thread()}{others}"
        self._exit(self._tell_the_others(message, 1))

    def _follow(self, status: int | None) -> None:
        """Exits because another rank has failed with `status`.

        None means that rank 0 cannot be reached. This rank then exits only if the failure notice exists.
        """
        if status is None and (self.notice is None or not os.path.exists(self.notice)):
            return
        if self._failing.acquire(blocking=False):
            self._exit(status or self._first_status())

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            cause = str(error).partition("\n")[0] or "Python could not allocate"
            return RunError(
                f"rank {self.launch.rank} on {socket.gethostname()} ran out of memory; lower "
                f"train.micro_batch, or see `megadeep plan --devices N` for layouts that fit. {cause}"
            )
        return error

    def _describe(self, error: BaseException) -> tuple[str, int]:
        if isinstance(error, ReportedError):
            return str(error), error.exit_status
        trace = "".join(traceback.format_exception(error)).rstrip()
        place = f"rank {self.launch.rank} on {socket.gethostname()}"
        return f"{self._lost_peer(error)}{place} failed:\n{trace}", 1

    def _lost_peer(self, error: BaseException) -> str:
        explained = self.launch.size == 1 or (self.notice is not None and os.path.exists(self.notice))
        if explained or self._heartbeat is None or not _BROKEN_LINK.search(str(error)):
            return ""
        return f"{silent}, so " if (silent := self._heartbeat.find_silent()) else ""

    def _tell_the_others(self, message: str, status: int) -> int:
        """Reports and announces this failure, unless another came first. Returns the job's exit status."""
        if not self._claim(message, status):
            self.console.log(message)
            return self._first_status()
        self.report(message)
        if self._heartbeat is not None:
            self._heartbeat.announce(status)
        return status

    def _claim(self, message: str, status: int) -> bool:
        if self.notice is not None:
            try:
                with open(self.notice, "x", encoding="utf-8", errors="replace") as file:
                    file.write(f"{_STATUS_PREFIX}{status}\n{message}\n")
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True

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
        if unfinished := stacks.unfinished_collectives():
            self.console.log(f"NCCL's flight recorder:\n{unfinished}")
        if self._heartbeat is not None:
            self._heartbeat.linger()
        os._exit(status)  # A normal exit would wait for threads and peers that never finish.
