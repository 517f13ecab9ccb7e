"""Starts a layout's ranks on this machine through DeepSpeed's launcher, and relays signals to them."""

import base64
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from megadeep.errors import RunError, UserError
from megadeep.runtime.launch import has_gpu_driver
from megadeep.runtime.ports import reserved_port
from megadeep.runtime.processes import command_of, is_alive
from megadeep.runtime.stopping import STOP_SIGNALS, StopRequest

SUPERVISOR_VARIABLE = "MEGADEEP_SUPERVISOR_PID"
_POLL_SECONDS = 0.1


def supervise(
    arguments: Sequence[str], ranks: int, device: str, stop: StopRequest, module: str = "megadeep"
) -> int:
    """Runs `python -m MODULE ARGUMENTS` on local ranks, and returns the job's exit status."""
    environment = module_environment() | {SUPERVISOR_VARIABLE: str(os.getpid())}
    gpus = [] if device == "cpu" else visible_gpus()
    if gpus and len(gpus) < ranks:
        raise UserError(f"the layout needs {ranks} GPUs, but {len(gpus)} are visible; or set run.device=cpu")
    environment["DS_ACCELERATOR"] = "cuda" if gpus else "cpu"
    slots = base64.urlsafe_b64encode(json.dumps({"localhost": gpus[:ranks] or [*range(ranks)]}).encode())
    with reserved_port() as port:
        # Only the per-node launcher: the `deepspeed` command would replace the devices and read a hostfile.
        command = [
            *(sys.executable, "-u", "-m", "deepspeed.launcher.launch", f"--world_info={slots.decode()}"),
            *("--master_addr=127.0.0.1", f"--master_port={port}", "--log_level=critical"),
            *("--module", module, *arguments),
        ]
        return _run_launcher(command, environment, ranks, stop)


def module_environment() -> dict[str, str]:
    """The environment for a `python -m` child, which must not let a user's tokenize.py shadow Python's."""
    return os.environ | ({} if os.getcwd() in sys.path else {"PYTHONSAFEPATH": "1"})


def _run_launcher(command: list[str], environment: dict[str, str], ranks: int, stop: StopRequest) -> int:
    # Start the launcher with the stop signals blocked, or it would answer one by killing the ranks in the
    # middle of a save. The ranks unblock them, and stop together.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    launcher = subprocess.Popen(command, env=environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    seen: dict[str, psutil.Process] = {}
    first_to_end: list[str] = []
    try:
        while True:
            if len(seen) < ranks:
                with suppress(psutil.NoSuchProcess):
                    seen |= _ranks_of(launcher.pid)
            first_to_end = first_to_end or [rank for rank, process in seen.items() if not is_alive(process)]
            with suppress(subprocess.TimeoutExpired):
                return _exit_status(launcher.wait(_POLL_SECONDS), first_to_end)
            if stop.reason:  # Again and again, because the ranks may not exist yet.
                for process in seen.values():
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.Signals[stop.reason.replace("SIGINT", "SIGUSR1")])
    finally:
        launcher.kill()  # After a second Ctrl-C in a user's program. The ranks end with their launcher.
        launcher.wait()


def _ranks_of(launcher: int) -> dict[str, psutil.Process]:
    return {
        word.replace("--local_rank=", "rank "): child
        for child in psutil.Process(launcher).children()
        for word in command_of(child)
        if word.startswith("--local_rank=")
    }


def _exit_status(status: int, first_to_end: list[str]) -> int:
    """Returns the launcher's exit status, or raises an error that names the rank that a signal killed.

    The launcher exits with a failed rank's status, which is minus the signal for a killed one. It does not
    say which rank that was, and it may end the others before their heartbeat can report it.
    """
    killed_by = -status if status < 0 else 256 - status
    if 0 < killed_by < 32:
        killed = "the launcher" if status < 0 else "a rank"
        first = f" ({' and '.join(sorted(first_to_end))} ended first)" if status > 0 and first_to_end else ""
        hint = "; the kernel does that when memory runs out" if killed_by == signal.SIGKILL else ""
        raise RunError(f"{killed} was ended by signal {killed_by}{first}{hint}")
    return status


def visible_gpus() -> list[str]:
    """Returns the GPU ids that the user has made visible, so that the launcher assigns only those."""
    if not has_gpu_driver():
        return []
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
