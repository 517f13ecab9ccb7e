"""What ranks check before the first step, and how a job that stands still ends."""

import os
import re
import signal
import socket
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from benchmarks.ports import free_port
from benchmarks.runs import PUBLISHED
from megadeep import Callback
from megadeep.config.layout import Layout
from megadeep.errors import UserError
from megadeep.runtime import agreement
from megadeep.runtime.stopping import StopRequest
from megadeep.train.start import run_rank
from megadeep.train.trainer import Trainer
from tests.commands import logged_steps, started, wait_until
from tests.ranks import launches, start
from tests.runs import column, events, overrides, small_config

ENDLESS = {"parallel.pipeline": 2, "train.steps": 10**6, "run.silence_seconds": 5}


def rank_on_its_own_host(launch, folder, settings, fault):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    with mock.patch.object(socket, "gethostname", lambda: f"host{launch.rank}"):
        if launch.rank == 1 and fault:
            settings = settings | (fault(folder) or {})
        run_rank(lambda: Trainer(small_config(folder / "run", settings)), launch, StopRequest())


def start_job(folder, settings, fault=None, ranks=slice(None)):
    return [start(rank_on_its_own_host, launch, folder, settings, fault) for launch in launches(2)[ranks]]


def outcome(processes, folder):
    try:
        wait_until(lambda: not any(process.is_alive() for process in processes), timeout=90)
        return [process.exitcode for process in processes], (folder / "stderr").read_text()
    finally:
        for process in processes:
            process.kill()


def other_version(folder):
    agreement.__version__ = "0.0.1"


def other_setting(folder):
    return {"optimizer.lr": 0.5}


def other_text(folder):
    from megadeep.data.text import builtin

    builtin.python_docs = lambda: ["another text " * 999]


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (other_version, {}, 'the version of megadeep: rank 1 on host1 has "0.0.1", but rank 0 on host0'),
        (other_setting, {}, "optimizer.lr: rank 1 on host1 has 0.5"),
        (other_text, {}, "the content of data.train: rank 1 on host1"),
        (None, {"parallel.tensor": 2}, "between the hosts host0 and host1"),
    ],
)
def test_a_mismatch_names_the_host_before_any_work(tmp_path, fault, settings, message):
    statuses, err = outcome(start_job(tmp_path, settings, fault), tmp_path)
    assert (statuses, err.count(message), (tmp_path / "run").exists()) == ([2, 2], 1, False)


def unmounted_disk(folder):
    os.chdir("/")


def test_a_file_that_one_host_lacks_is_its_fault_and_may_be_retried(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("some text " * 99)
    monkeypatch.chdir(tmp_path)
    statuses, err = outcome(
        start_job(tmp_path, {"data.train": "/proc/self/cwd/text"}, unmounted_disk), tmp_path
    )
    assert (statuses, err.count("on host1: data.train")) == ([1, 1], 1)


def test_tensor_groups_must_not_straddle_hosts():
    agreement.check_tensor_groups(Layout(2, 3), ["a", "a", "a", "a", "b", "b"])
    with pytest.raises(UserError, match="hosts a and b"):
        agreement.check_tensor_groups(Layout(2, 3), ["a", "a", "a", "b", "b", "b"])


@pytest.mark.slow
def test_a_rank_that_never_comes_ends_the_wait(tmp_path):
    statuses, err = outcome(start_job(tmp_path, {"run.join_seconds": 5}, ranks=slice(1)), tmp_path)
    assert (statuses, "rank(s) 1 never came" in err, "Traceback" in err) == ([1], True, False)


def stuck_in_a_step(folder):
    from megadeep.engine.stage_passes import StagePasses

    StagePasses.forward = lambda *args: time.sleep(1000)


@pytest.mark.slow
def test_a_live_rank_that_is_stuck_is_named_and_all_leave_their_stacks(tmp_path):
    settings = ENDLESS | {"run.stall_seconds": 8, "run.silence_seconds": 60}
    statuses, err = outcome(start_job(tmp_path, settings, stuck_in_a_step), tmp_path)
    assert (statuses, err.count("no progress"), "the others wait for rank 1 on host1" in err) == (
        [1, 1],
        1,
        True,
    )
    assert "train_batch" in (tmp_path / "run/logs/rank-0.log").read_text()
    assert "time.sleep(1000)" in (tmp_path / "run/logs/rank-1.log").read_text()


@pytest.mark.slow
def test_a_frozen_leader_is_named_and_killed(tmp_path):
    processes = start_job(tmp_path, ENDLESS)
    wait_until(lambda: logged_steps(tmp_path / "run"))
    os.kill(processes[0].pid, signal.SIGSTOP)
    statuses, err = outcome(processes, tmp_path)
    assert (statuses, "rank 1 on host1 has not reached rank 0 on host0" in err) == (
        [-signal.SIGKILL, 1],
        True,
    )


class KillBetweenTransfers(Callback):
    def before_step(self, trainer):
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)


class KillInsideATransfer(Callback):
    """Rank 0 kills rank 1 as a message of 256 MB begins to arrive. gloo does not wake a wait for the rest."""

    def before_step(self, trainer):
        sender, message = torch.tensor(os.getpid()), torch.full([2**26], float(dist.get_rank()))
        dist.broadcast(sender, 1)
        if dist.get_rank() == 1:
            dist.send(message, 0)
            time.sleep(1000)
        receiving = dist.irecv(message, 1)
        wait_until(lambda: message[0], pause=0)
        os.kill(int(sender), signal.SIGKILL)
        receiving.wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill", "silence", "message"),
    [
        ("KillBetweenTransfers", 600, "rank 1 on host1 stopped answering"),
        ("KillInsideATransfer", 5, "rank 1 on host1 (has been silent|stopped answering)"),
    ],
)
def test_a_killed_rank_is_named_and_ends_the_job(tmp_path, kill, silence, message):
    settings = ENDLESS | {"run.silence_seconds": silence, "train.callbacks": [f"{__name__}:{kill}"]}
    statuses, err = outcome(start_job(tmp_path, settings), tmp_path)
    assert (statuses, len(re.findall(message, err))) == ([1, -signal.SIGKILL], 1), err


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job_but_a_suspended_one_goes_on(tmp_path):
    launcher = ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", "--max-restarts=1"]
    words = overrides(tmp_path, ENDLESS, {"checkpoint.every": 3})
    with started(*launcher, "-m", "megadeep", "train", PUBLISHED, *words) as job:
        wait_until(lambda: logged_steps(tmp_path) and events(tmp_path, "save"), job)
        ranks = psutil.Process(job.pid).children()
        for number, pause in ((signal.SIGSTOP, 12), (signal.SIGCONT, 2)):
            for rank in ranks:
                os.killpg(rank.pid, number)
            time.sleep(pause)
        assert all(rank.is_running() for rank in ranks)
        ranks[1].kill()
        wait_until(lambda: events(tmp_path, "resume"), job)
        wait_until(lambda: logged_steps(tmp_path) > events(tmp_path, "resume")[0]["step"], job)
        (tmp_path / "STOP").touch()
        job.communicate(timeout=100)
    assert (job.returncode, column(tmp_path, "step")) == (0, list(range(1, logged_steps(tmp_path) + 1)))
