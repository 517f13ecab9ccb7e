"""Describes, from another thread, where this rank's threads and collectives are, to diagnose a hang."""

import linecache
import os
import sys
import threading
import traceback
from types import FrameType

import torch

_SHOWN_FRAMES = 12
_RECORDER_SECONDS = 5
_TRANSFER_FILES = ("/torch/distributed/", "/deepspeed/comm/")
WAITING = "a transfer"


def all_threads() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )


def main_thread() -> str:
    return "".join(traceback.format_stack(_main_frame(), _SHOWN_FRAMES)).rstrip()


def whereabouts() -> str:
    """Returns `WAITING` if the main thread is in a transfer, and otherwise its file and line.

    NCCL is asynchronous, so a wait for it shows only at the later line that reads a result.
    """
    frame = _main_frame()
    file = frame.f_code.co_filename
    # A transfer that was begun earlier is waited for in C++, so the innermost frame is then our own.
    line = linecache.getline(file, frame.f_lineno)
    waits = "wait()" in line or any(part in file for part in _TRANSFER_FILES)
    return WAITING if waits else f"{os.path.basename(file)}:{frame.f_lineno}"


def unfinished_collectives() -> str:
    """Returns NCCL's flight record as JSON. NCCL would dump it only at its own timeout, which is later."""
    dump, found = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None), []
    if dump is not None and torch.cuda.is_initialized():
        # It asks the GPU, which may never answer.
        asking = threading.Thread(target=lambda: found.append(dump(onlyActive=True).decode()), daemon=True)
        asking.start()
        asking.join(_RECORDER_SECONDS)
    return "".join(found)


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]
