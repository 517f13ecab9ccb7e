"""Trains a sweep's runs on this machine, each in a `megadeep train` process of its own."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

from megadeep.checkpoint.files import named_failure
from megadeep.errors import UserError
from megadeep.report.folders import SWEEP_LOG
from megadeep.runtime.stopping import StopRequest
from megadeep.runtime.supervisor import module_environment, visible_gpus
from megadeep.sweep import folder
from megadeep.sweep.folder import Status
from megadeep.sweep.grid import Run

T = TypeVar("T")
_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1


class Slot(NamedTuple):
    """The share of the machine that one run has at a time. An empty list leaves a run all that there is."""

    gpus: Sequence[str] = ()
    cores: Sequence[int] = ()


class Training(NamedTuple):
    run: Run
    slot: Slot
    process: subprocess.Popen[bytes]


def slots_for(runs: Sequence[Run], jobs: int) -> list[Slot]:
    """Divides the GPUs and the cores into a share for each job, and refuses a run that would not fit one."""
    jobs = max(1, min(jobs, len(runs)))
    on_gpus = [run for run in runs if run.config.run.device != "cpu"]
    gpus = _shares(visible_gpus() if on_gpus else [], jobs)
    for run in on_gpus:
        if 0 < len(gpus[0]) < run.ranks:
            have = (
                f"--jobs {jobs} leaves each run {len(gpus[0])}" if jobs > 1 else f"{len(gpus[0])} are visible"
            )
            raise UserError(f"{run.name} needs {run.ranks} GPUs, but {have}")
    if jobs == 1:
        return [Slot()]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return list(map(Slot, gpus, _shares(cores, jobs)))


def _shares(items: list[T], count: int) -> list[list[T]]:
    """Returns equal shares of neighbouring items. If there are too few, each item is in several shares."""
    size = max(1, len(items) // count)
    return [items[index * size % max(1, len(items)) :][:size] for index in range(count)]


def train_all(
    runs: Sequence[Run], slots: Sequence[Slot], stop: StopRequest, say: Callable[[str], None]
) -> dict[str, Status]:
    """Gives each run one start, and returns how each of those ended, by the run's name.

    A run that another process is training is left to it, and is looked at again when that process ends.
    """
    waiting, free = list(runs), list(slots)
    active: list[Training] = []
    ended: dict[str, Status] = {}
    elsewhere: set[str] = set()
    while active or (waiting and not stop.reason):
        for run in list(waiting):
            if not free or stop.reason:
                break
            if (claim := folder.claim(run)) is None:
                if run.name not in elsewhere:
                    say(f"{run.name}: another process is training it")
                    elsewhere.add(run.name)
                continue
            waiting.remove(run)
            with claim:
                try:
                    folder.refuse_other_settings(run)
                except UserError as error:  # Another sweep has used the folder since this one began.
                    say(f"{run.name}: failed: {error}")
                    ended[run.name] = Status("failed")
                    continue
                if not folder.status_of(run).is_final:
                    active.append(_start(run, free.pop(0), claim))
                    say(f"{run.name}: training ({len(runs) - len(waiting)} of {len(runs)})")
        time.sleep(_POLL_SECONDS)
        for training in list(active):
            if training.process.poll() is not None:
                active.remove(training)
                free.append(training.slot)
                ended[training.run.name] = _outcome(training, stop, say)
            elif stop.reason:  # Again and again, in case the process was still starting.
                training.process.terminate()
    return ended


def _start(run: Run, slot: Slot, claim: BinaryIO) -> Training:
    """Starts the run's process. It inherits the claim, which therefore lasts exactly as long as it does."""
    arguments = folder.prepare(run)
    environment = module_environment() | {"PYTHONUNBUFFERED": "1"}
    if slot.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
    prctl = getattr(ctypes.CDLL(None), "prctl", None)

    def confine() -> None:
        if prctl:  # If the sweep is killed, the run saves and frees its GPUs.
            prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if slot.cores:
            os.sched_setaffinity(0, slot.cores)

    with named_failure("write", run.folder / SWEEP_LOG), open(run.folder / SWEEP_LOG, "ab", 0) as log:
        log.write(os.fsencode(f"\n$ megadeep train {shlex.join(arguments)}\n"))
        process = subprocess.Popen(
            [sys.executable, "-m", "megadeep", "train", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[claim.fileno()],
            preexec_fn=confine,
        )
    return Training(run, slot, process)


def _outcome(training: Training, stop: StopRequest, say: Callable[[str], None]) -> Status:
    run, code = training.run, training.process.returncode
    status, detail = folder.status_of(run), ""
    was_interrupted = stop.reason and (code < 0 or code > 128)
    if code and not was_interrupted and status.state != "diverged":
        status = status._replace(state="failed")
        detail = f": ended by signal {-code}" if code < 0 else f": {folder.last_error(run)}"
    elif status.valid_loss is not None:
        detail = f", with validation loss {status.valid_loss:.4f}"
    say(f"{run.name}: {status.state}{detail}")
    return status
