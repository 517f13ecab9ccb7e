"""How long ranks wait for each other. torch 2.8 needs another way than later versions do."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from benchmarks.ports import free_port
from megadeep.config.training import RunConfig
from megadeep.errors import RunError
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world, process_groups
from megadeep.runtime.rendezvous import fresh_store
from megadeep.runtime.step_agreement import StepAgreement
from tests.ranks import on_ranks
from tests.runs import build_phase, layout, small_config

CPU, SECONDS = torch.device("cpu"), 2
HASTY = RunConfig.by_default().model_copy(update={"join_seconds": SECONDS})


def _leave(world, port):
    """Returns the launch with which to join again."""
    world.barrier()
    dist.destroy_process_group()
    return Launch(world.rank, world.size, world.rank, world.size, "127.0.0.1", port)


def _sums_with_a_late_rank(world, port, config):
    distributed_c10d.default_pg_timeout = timedelta(seconds=SECONDS)  # in place of torch's 30 minutes
    world = join_world(_leave(world, port), CPU, HASTY)
    StepAgreement(world, CPU)
    build_phase(world, config)
    sums = [(torch.ones(1), group) for group in process_groups() if group.size() > 1]
    time.sleep(1.25 * SECONDS * world.rank)
    for work in [dist.all_reduce(total, group=group, async_op=True) for total, group in sums]:
        work.wait()
    return [int(total) for total, _ in sums]


def test_every_group_waits_longer_than_joining_may_take(tmp_path):
    config = small_config(tmp_path, layout(pipeline=2), {"model.layers": 2})
    for sums in on_ranks(2, _sums_with_a_late_rank, free_port(), config):
        assert len(sums) == 5 and set(sums) == {2}


def _join_without_the_other(world, port):
    launch = _leave(world, port)
    if world.rank:  # It comes to the meeting, and never connects.
        fresh_store(launch, 60)
        time.sleep(60)
    else:
        join_world(launch, CPU, HASTY)


def test_joining_ends_in_time_if_a_rank_never_connects():
    with pytest.raises(RunError, match=r"could not meet the other ranks .*run.join_seconds=2"):
        on_ranks(2, _join_without_the_other, free_port(), timeout=30)
