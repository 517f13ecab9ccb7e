"""Starting a layout's ranks on this machine, through DeepSpeed's launcher, and relaying signals to them."""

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
from megadeep.runtime.stopping import STOP_SIGNALS, StopRequest

SUPERVISOR_VARIABLE = "MEGADEEP_SUPERVISOR_PID"
_POLL_SECONDS = 0.1


def supervise(
    arguments: Sequence[str], ranks: int, device: str, stop: StopRequest, module: str = "megadeep"
) -> int:
    """Runs `python -m MODULE ARGUMENTS` on local ranks, and returns the job's exit status."""
    environment = os.environ | {SUPERVISOR_VARIABLE: str(os.getpid())}
    gpus = [] if device == "cpu" else visible_gpus()
    if gpus and len(gpus) < ranks:
        raise UserError(f"the layout needs {ranks} GPUs, but {len(gpus)} are visible; or set run.device=cpu")
    environment["DS_ACCELERATOR"] = "cuda" if gpus else "cpu"
    if os.getcwd() not in sys.path:  # `python -m` would let the user's own tokenize.py shadow Python's.
        environment["PYTHONSAFEPATH"] = "1"
    slots = base64.urlsafe_b64encode(json.dumps({"localhost": gpus[:ranks] or [*range(ranks)]}).encode())
    with reserved_port() as port:
        # The launcher's per-node half: the outer half would replace the user's devices and read a hostfile.
        command = [
            *(sys.executable, "-u", "-m", "deepspeed.launcher.launch", f"--world_info={slots.decode()}"),
            *("--master_addr=127.0.0.1", f"--master_port={port}", "--log_level=critical"),
            *("--module", module, *arguments),
        ]
        return _run_launcher(command, environment, stop)


def _run_launcher(command: list[str], environment: dict[str, str], stop: StopRequest) -> int:
    # The launcher inherits the block and never lifts it. It would answer a signal by ending the ranks one
    # by one, mid-save; the ranks lift it and stop together.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    launcher = subprocess.Popen(command, env=environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return _exit_status(launcher.wait(_POLL_SECONDS))
            if stop.reason:  # Again and again, because the ranks may not exist yet.
                with suppress(psutil.NoSuchProcess):
                    for rank in psutil.Process(launcher.pid).children():
                        rank.send_signal(signal.Signals[stop.reason.replace("SIGINT", "SIGUSR1")])
    finally:
        launcher.kill()  # After a second Ctrl-C in a user's program. The ranks end with their launcher.
        launcher.wait()


def _exit_status(status: int) -> int:
    """The launcher exits with a failed rank's status, which is minus the signal for a killed one."""
    killed_by = -status if status < 0 else 256 - status
    if 0 < killed_by < 32:
        hint = "; the kernel does that when memory runs out" if killed_by == signal.SIGKILL else ""
        raise RunError(f"{'the launcher' if status < 0 else 'a rank'} was ended by signal {killed_by}{hint}")
    return status


def visible_gpus() -> list[str]:
    """The user's own device ids, so that the launcher hands out those and no others."""
    if not has_gpu_driver():
        return []
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
