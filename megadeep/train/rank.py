"""The life of one rank's process, from joining the others to its exit."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.parallel.world import World
from megadeep.train import devices
from megadeep.train.console import Console
from megadeep.train.environment import Launch
from megadeep.train.failure import FailureReporter
from megadeep.train.inputs import checked_inputs
from megadeep.train.run_folder import RunFolder
from megadeep.train.stopping import StopRequest


def run_rank(load_config: Callable[[], Config], launch: Launch, stop: StopRequest) -> None:
    """Returns when the run is done or stopped. On a failure it reports and ends the process."""
    started, console = time.monotonic(), Console(leads=launch.rank == 0)
    failures, world = FailureReporter(console, launch.rank), None
    try:
        world = devices.join_world(launch, _device_or_cpu(load_config, launch))
        # The ranks have met first, so a mistake is shown once, even if only one host can see it.
        config = world.together(load_config)
        device = world.together(lambda: devices.choose_device(config.run.device, launch))
        layout, data = world.together(lambda: checked_inputs(config, launch.size))
        folder = _enter(Path(config.run.dir), world, console)
        failures.watch(world.on_leader(folder.new_failure_notice))

        from megadeep.train.job import Job  # DeepSpeed chatters, and picks its device, as it is imported.

        Job(config, layout, data, device, world, console).train(folder, stop, started)
        world.barrier()
        dist.destroy_process_group()
    except Exception as error:
        failures.fail(error, world)


def _device_or_cpu(load_config: Callable[[], Config], launch: Launch) -> torch.device:
    try:
        return devices.choose_device(load_config().run.device, launch)
    except UserError:
        return torch.device("cpu")


def _enter(path: Path, world: World, console: Console) -> RunFolder:
    folder = RunFolder(path)
    world.on_leader(lambda: folder.claim(console.warn))
    world.together(lambda: console.divert_chatter(folder.logs / f"rank-{world.rank}.log"))
    return folder
