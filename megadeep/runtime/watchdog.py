"""Ends this rank from a thread when its launcher has ended, even while the rank waits in a collective."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from megadeep.runtime.processes import command_of, is_alive
from megadeep.runtime.stopping import STOP_SIGNALS
from megadeep.runtime.supervisor import SUPERVISOR_VARIABLE

_POLL_SECONDS = 0.2
_DEEPSPEED = {"deepspeed", "ds", "deepspeed.launcher.runner"}
_TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


def end_with_the_job() -> None:
    """Makes a rank that has nothing to save exit at once on Ctrl-C, or when its launcher ends."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _watch(lambda reason: os._exit(1), threading.Event())


@contextmanager
def watching_launchers(ask_to_stop: Callable[[str], None]) -> Iterator[None]:
    """Ends or stops this rank if its launcher ends, so that it does not keep the run folder and its GPU."""
    thread = _watch(ask_to_stop, done := threading.Event())
    try:
        yield
    finally:
        done.set()
        thread.join()


def _watch(ask_to_stop: Callable[[str], None], done: threading.Event) -> threading.Thread:
    vital, outer = _launchers()

    def watch() -> None:
        while vital and not done.wait(_POLL_SECONDS):
            if not all(map(is_alive, vital)):
                os._exit(1)
            # The outer `deepspeed` process has no signal handlers, so its end is all we learn of a SIGTERM.
            if outer is not None and not is_alive(outer):
                ask_to_stop("the end of the deepspeed command")

    thread = threading.Thread(target=watch, name="launcher watchdog", daemon=True)
    thread.start()
    return thread


def _launchers() -> tuple[list[psutil.Process], psutil.Process | None]:
    """Returns the processes whose end must end this rank at once, and the outer `deepspeed` command."""
    ancestors = psutil.Process().parents()
    parent, grandparent, *_ = [*ancestors, None, None]
    inner = parent if "deepspeed.launcher.launch" in command_of(parent) else None
    if supervisor := os.environ.get(SUPERVISOR_VARIABLE):
        if inner is None or grandparent is None or grandparent.pid != int(supervisor):
            os._exit(1)  # The job was killed while this rank was starting.
        return [inner, grandparent], None
    if inner is not None:
        return [inner], grandparent if _runs(grandparent, _DEEPSPEED) else None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return [process for process in ancestors if _runs(process, _TORCHRUN)][:1], None
    return [], None


def _runs(process: psutil.Process | None, names: set[str]) -> bool:
    return any(os.path.basename(word) in names for word in command_of(process)[:4])
