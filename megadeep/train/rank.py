"""The life of one training rank, from joining the others to its exit."""

import time
from collections.abc import Callable
from pathlib import Path

from megadeep.config.whole import Config
from megadeep.parallel.world import World
from megadeep.runtime import agreement
from megadeep.runtime.console import Console
from megadeep.runtime.device import choose_device
from megadeep.runtime.launch import Launch
from megadeep.runtime.session import session
from megadeep.runtime.stopping import StopRequest
from megadeep.train.inputs import checked_inputs
from megadeep.train.run_folder import RunFolder


def run_rank(load_config: Callable[[], Config], launch: Launch, stop: StopRequest) -> None:
    """Returns when the run is done or stopped."""
    started = time.monotonic()
    with session(launch, lambda: load_config().run) as (world, hosts, console, failures, progressed):
        config = world.together(load_config)
        agreement.check_same(agreement.settings(config), world, hosts)
        world.together(lambda: choose_device(config.run.device, launch))
        layout, data = world.together(lambda: checked_inputs(config, launch.size))
        agreement.check_same(agreement.contents(data), world, hosts)
        world.together(lambda: agreement.check_tensor_groups(layout.tensor, hosts))
        folder = _enter(Path(config.run.dir), world, console)
        failures.watch(world.on_leader(folder.new_failure_notice))

        from megadeep.train.job import Job  # DeepSpeed chatters, and picks its device, as it is imported.

        Job(config, layout, data, launch, world, console).train(folder, stop, started, progressed)


def _enter(path: Path, world: World, console: Console) -> RunFolder:
    folder = RunFolder(path)
    world.on_leader(lambda: folder.claim(console.warn))
    agreement.check_shared(path, world)
    world.together(lambda: console.divert_chatter(folder.logs / f"rank-{world.rank}.log"))
    return folder
