"""Where this rank's threads are, as seen from another thread."""

import linecache
import sys
import threading
import traceback
from types import FrameType

_SHOWN_FRAMES = 12
_TRANSFER_FILES = ("/torch/distributed/", "/deepspeed/comm/", "/deepspeed/runtime/pipe/p2p")


def all_threads() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )


def main_thread() -> str:
    return "".join(traceback.format_stack(_main_frame(), _SHOWN_FRAMES)).rstrip()


def waits_for_a_peer() -> bool:
    """A guess. On a GPU the wait often shows only later, where a result is read."""
    frame = _main_frame()
    file = frame.f_code.co_filename
    if "/megadeep/parallel/" in file:
        return ".wait()" in linecache.getline(file, frame.f_lineno)
    return any(part in file for part in _TRANSFER_FILES)


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]
