"""Stops and failures that begin on one rank."""

import os
import signal
import sys
import time
from multiprocessing.connection import wait

import pytest

from megadeep import ops
from megadeep.errors import RunError, UserError
from megadeep.runtime.stopping import StopRequest
from megadeep.train.start import run_rank
from megadeep.train.trainer import Trainer
from tests.commands import logged_steps, wait_until
from tests.ranks import launches, on_ranks, start
from tests.runs import build_phase, events, layout, small_config, train

ENDLESS = layout(pipeline=3) | {"train.steps": 10**6}


def _rank(config, launch, screen, sabotage):
    with open(screen, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if sabotage:
        sabotage(launch.rank)
    run_rank(lambda: Trainer(config), launch, StopRequest().listen())


@pytest.fixture
def start_job(tmp_path):
    ranks = []

    def start_job(sabotage=None):
        config = small_config(tmp_path, ENDLESS)
        ranks.extend(start(_rank, config, launch, tmp_path / "screen", sabotage) for launch in launches(3))
        return ranks

    yield start_job
    for rank in ranks:
        rank.kill()


def exit_codes(ranks, seconds):
    deadline = time.monotonic() + seconds
    for rank in ranks:
        rank.join(deadline - time.monotonic())
    return [rank.exitcode for rank in ranks]


@pytest.mark.parametrize(
    ("reason", "rank"), [("SIGTERM", 2), ("SIGUSR1", 1), ("SIGINT", 0), ("the STOP file", None)]
)
def test_a_request_to_one_rank_stops_all_at_one_step(tmp_path, start_job, reason, rank):
    ranks = start_job()
    wait_until(lambda: logged_steps(tmp_path) >= 2)
    if rank is None:
        (tmp_path / "STOP").touch()
    else:
        os.kill(ranks[rank].pid, signal.Signals[reason])
    assert exit_codes(ranks, 60) == [0, 0, 0]
    (stop,) = events(tmp_path, "stop")
    assert (stop["reason"], stop["step"]) == (reason, logged_steps(tmp_path))
    assert len(list(tmp_path.glob(f"checkpoints/step-{stop['step']:08d}/rank-*"))) == 3
    assert not (tmp_path / "STOP").exists()


def _break_rank_one_and_freeze_rank_two(rank):
    from megadeep.engine.engine import Engine

    if rank:
        Engine.step = lambda *arguments: 1 / 0 if rank == 1 else time.sleep(1000)


def test_an_exception_on_one_rank_ends_all_with_that_traceback_alone(tmp_path, start_job):
    ranks = start_job(_break_rank_one_and_freeze_rank_two)
    wait([ranks[1].sentinel], 200)
    assert exit_codes(ranks, 20) == [1, 1, 1]
    screen = (tmp_path / "screen").read_text()
    assert screen.count("Traceback") == screen.count("ZeroDivisionError") == screen.count("rank 1 on") == 1


def _kernels_when_rank_one_fails_its_self_check(world, config, failure):
    if world.rank == 1:
        ops.check_kernels = lambda *arguments: failure
    return build_phase(world, config).engine.compute.kernels.backend


def test_one_failed_self_check_moves_all_ranks_to_pytorch_or_stops_them(tmp_path):
    failed = ops.KernelStatus("torch", "the output is off", "failed: the output is off")
    auto, native = (small_config(tmp_path, layout(data=2), {"run.kernels": k}) for k in ("auto", "native"))
    assert on_ranks(2, _kernels_when_rank_one_fails_its_self_check, auto, failed) == ["torch", "torch"]
    with pytest.raises(RunError, match=r"run\.kernels=native, but on rank 1, the output is off"):
        on_ranks(2, _kernels_when_rank_one_fails_its_self_check, native, failed)


def test_a_users_own_files_in_the_run_folder_are_kept(tmp_path):
    (tmp_path / "STOP").mkdir()
    (tmp_path / "config.yaml").write_text("# mine\n")
    for _ in range(2):
        train(tmp_path, {"train.steps": 0})
    assert [path.read_text() for path in tmp_path.glob("config.*.yaml")] == ["# mine\n"]


def test_a_run_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"run\.dir=.*Not a directory"):
        train(tmp_path / "file/run")
