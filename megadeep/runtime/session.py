"""Runs a process as a rank: it joins the other ranks, runs under the heartbeat, and leaves with them."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from megadeep.config.training import RunConfig
from megadeep.errors import ReportedError, RunError
from megadeep.runtime import agreement
from megadeep.runtime.console import Console
from megadeep.runtime.device import choose_device, device_warnings, many_gpu_queues
from megadeep.runtime.failure import FailureReporter
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import joined
from megadeep.world import World


class Session(NamedTuple):
    """What a rank has once it has joined its job."""

    world: World
    hosts: list[str]  # of each rank
    console: Console
    failures: FailureReporter
    progressed: Callable[[], None]  # to call at least every run.stall_seconds
    launch: Launch
    device: torch.device
    resources: ExitStack  # released only after a failure is reported, since that may wait for other ranks


@contextmanager
def session(
    launch: Launch,
    run_settings: Callable[[], RunConfig],
    raises: bool = False,
    report: Callable[[str], None] | None = None,
) -> Iterator[Session]:
    """Joins the job for the length of the block.

    A failure is reported once for the whole job, to `report` or else to the console. With `raises` the
    exception is then raised again; otherwise the process exits.
    """
    console = Console(leads=launch.rank == 0)
    failures, world = FailureReporter(console, launch, report or console.error, raises), None
    with many_gpu_queues(), ExitStack() as resources:
        try:
            # Join the other ranks even after an error, so that it is shown once, whichever hosts have it.
            run, device = RunConfig.by_default(), torch.device("cpu")
            problem: ReportedError | None = None
            try:
                device = choose_device((run := run_settings()).device, launch)
            except ReportedError as error:
                problem = error
            world = resources.enter_context(joined(launch, device, run))
            hosts, kinds = zip(*world.all_gather((socket.gethostname(), device.type)), strict=True)
            heartbeat = resources.enter_context(failures.guarding(run, world, hosts))
            agreement.check_same(agreement.versions(), world, hosts)
            world.together(lambda: _check_devices(problem, kinds, hosts), alike=True)
            warnings = world.gather(list(device_warnings(run.device, device, launch)))
            for warning in dict.fromkeys(warning for of_rank in warnings for warning in of_rank):
                console.warn(warning)
            resources.callback(console.close)
            yield Session(
                world, list(hosts), console, failures, heartbeat.progressed, launch, device, resources
            )
            world.barrier()
        except BaseException as error:
            failures.fail(error, world)


def _check_devices(problem: ReportedError | None, kinds: tuple[str, ...], hosts: tuple[str, ...]) -> None:
    """Refuses a job that mixes CPU and GPU ranks, which would hang in its first collective."""
    if problem is not None:
        raise problem
    if len(set(kinds)) > 1 and kinds[rank := torch.distributed.get_rank()] == "cpu":
        other = kinds.index("cuda")
        raise RunError(f"rank {rank} on {hosts[rank]} has no GPU, but rank {other} on {hosts[other]} has one")
