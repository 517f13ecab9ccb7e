"""A process's time as a rank: it meets the others, is watched while it works, and leaves with them."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from megadeep.config.training import RunConfig
from megadeep.errors import ReportedError, UserError
from megadeep.parallel.world import World
from megadeep.runtime import agreement
from megadeep.runtime.console import Console
from megadeep.runtime.device import choose_device
from megadeep.runtime.failure import FailureReporter
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world

_LEAVING_SECONDS = 60


class Session(NamedTuple):
    world: World
    hosts: list[str]  # of each rank
    console: Console
    failures: FailureReporter
    progressed: Callable[[], None]  # to call at least every run.stall_seconds


@contextmanager
def session(launch: Launch, run_settings: Callable[[], RunConfig]) -> Iterator[Session]:
    """A failure inside it is reported once for the job, and ends the process."""
    console = Console(leads=launch.rank == 0)
    failures, world, heartbeat = FailureReporter(console, launch.rank), None, None
    status = 1
    try:
        run, device = _enough_to_meet(run_settings, launch)
        world = join_world(launch, device, run)
        hosts = world.all_gather(socket.gethostname())
        agreement.check_same(agreement.versions(), world, hosts)
        heartbeat = failures.guard(run, launch, world, hosts)
        yield Session(world, hosts, console, failures, heartbeat.progressed)
        world.barrier()
        status = 0
    except Exception as error:
        if launch.size == 1 and failures.notice is None and isinstance(error, ReportedError):
            raise
        failures.fail(error, world)
    finally:
        if heartbeat is not None:
            heartbeat.stop()
        if dist.is_initialized():
            _leave(status)


def _leave(status: int) -> None:
    """NCCL can hang as it shuts down, when no heartbeat watches any more."""
    giving_up = threading.Timer(_LEAVING_SECONDS, os._exit, [status])
    giving_up.start()
    try:
        dist.destroy_process_group()
    finally:
        giving_up.cancel()


def _enough_to_meet(run_settings: Callable[[], RunConfig], launch: Launch) -> tuple[RunConfig, torch.device]:
    """The ranks meet in spite of a mistake, so that it is shown once, even if only one host can see it."""
    try:
        run = run_settings()
        return run, choose_device(run.device, launch)
    except UserError:
        return RunConfig.by_default(), torch.device("cpu")
