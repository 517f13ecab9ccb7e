"""Jobs on two hosts, started by launch/hostfile.sh."""

import json
import signal
import subprocess
import time

import psutil
import pytest
import torch

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.train import loop
from tests.cluster.hosts import SCRIPT, cluster_in, require
from tests.commands import logged_steps, run, started, wait_until
from tests.runs import FEW_PASSES, column, events, layout, overrides, train

ENDLESS = {"parallel.pipeline": 2, "train.steps": 10**6, "checkpoint.every": 5, "run.silence_seconds": 6}
ONE_EACH = {"alpha": 1, "beta": 1}
pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def training(cluster, slots, folder, *settings, machine="login", **variables):
    command = cluster.launch(slots, "train", PUBLISHED, *overrides(folder, *settings), machine=machine)
    return started(*command, env=cluster.environment | variables, stderr=subprocess.STDOUT)


def finish(job, timeout=200):
    return job.communicate(timeout=timeout)[0], job.returncode


def test_two_by_two_matches_one_process_and_odd_text_survives(cluster, tmp_path):
    folder, settings = tmp_path / """it's 100%n "a" $HOME `run` \\ *""", FEW_PASSES | {"train.steps": 4}
    text = tmp_path / "é;'%h$(x)*.txt"
    text.write_text("Deep nets learn from long texts. " * 400)
    settings["data.train"], odd = text, """^lo,%h "$x" `y` \\"""
    with training(cluster, {"alpha": 2, "beta": 2}, folder, settings, layout(2, 2), NCCL_IB_HCA=odd) as job:
        wait_until(lambda: len(cluster.programs("beta")) >= 3, job)
        assert cluster.programs("beta")[-1].environ()["NCCL_IB_HCA"] == odd
        output, status = finish(job)
    assert status == 0, output
    single = train(tmp_path / "one", settings)
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(column(folder, key), single.column(key), rtol=1e-4, atol=0)
    assert load_config(str(folder / "config.yaml")).data.train == str(text)


@pytest.mark.parametrize("fault", ["power off", "freeze"])
def test_a_lost_host_ends_the_job_in_time_and_the_other_goes_on(cluster, tmp_path, fault):
    with training(cluster, ONE_EACH, tmp_path, ENDLESS) as job:
        wait_until(lambda: logged_steps(tmp_path) and events(tmp_path, "save"), job)
        if fault == "freeze":
            (rank,) = [p for p in cluster.programs("beta") if "--local_rank=0" in p.cmdline()]
            rank.send_signal(signal.SIGSTOP)
        else:
            cluster.power_off("beta")
        began = time.monotonic()
        output, status = finish(job)
    assert (status != 0, time.monotonic() - began < 60) == (True, True)
    assert "rank 1 on beta has been silent" in output
    # Rank 0 may wait in a transfer, for the ranks' agreement or for a save. Each is under the training loop.
    assert "rank 0 was at:" in output
    assert f'File "{loop.__file__}"' in (tmp_path / "logs/rank-0.log").read_text()
    for host in ONE_EACH if fault == "freeze" else ["alpha"]:
        wait_until(lambda host=host: not cluster.programs(host), timeout=5)
    if fault == "freeze":
        return  # Going on is the same after either fault.

    steps = logged_steps(tmp_path) + 2
    with training(cluster, {"alpha": 1}, tmp_path, {"train.steps": 10**6, "train.stop_after": steps}) as job:
        output, status = finish(job)
    assert (status, "resuming from" in output) == (0, True)
    assert column(tmp_path, "step") == list(range(1, steps + 1))


def test_without_ssh_each_host_starts_itself_and_a_signal_saves(cluster, tmp_path):
    with (
        training(cluster, ONE_EACH, tmp_path, ENDLESS, machine="alpha", NODE_RANK="0") as first,
        training(cluster, ONE_EACH, tmp_path, ENDLESS, machine="beta", NODE_RANK="1") as second,
    ):
        wait_until(lambda: logged_steps(tmp_path), first)
        next(p for p in psutil.Process(second.pid).children() if str(SCRIPT) in p.cmdline()).terminate()
        assert (finish(first)[1], finish(second)[1]) == (0, 0)
    assert events(tmp_path, "save")[-1]["step"] == logged_steps(tmp_path)


def test_a_run_folder_that_one_host_cannot_see_names_it(cluster):
    with training(cluster, ONE_EACH, cluster.folder / "local/run") as job:
        output, status = finish(job)
    assert (status, output.count("error: on beta: run.dir=")) == (1, 1)  # 1, so that Slurm retries it


def test_doctor_measures_every_link(cluster):
    words = ["doctor", PUBLISHED, "parallel.pipeline=2", "--json"]
    status, out, err = run(*cluster.launch({"alpha": 2, "beta": 2}, *words), env=cluster.environment)
    assert status == 0, err
    printed = [line.removeprefix("alpha: ") for line in out.splitlines() if line.startswith("alpha: ")]
    report = json.loads("\n".join(printed[printed.index("{") : printed.index("}") + 1]))
    assert [rank["host"] for rank in report["ranks"]] == ["alpha", "alpha", "beta", "beta"]
    assert sorted((link["kind"], link["ranks"]) for link in report["links"] if link["intact"]) == [
        ("data", [0, 1]),
        ("data", [2, 3]),
        ("pipeline", [0, 2]),
        ("pipeline", [1, 3]),
    ]


@pytest.mark.parametrize(
    ("hosts", "folder", "word", "message"),
    [
        ("alpha slots=1", "a b", "run.seed=1", "cannot carry the path"),
        ("alpha slots=1", "ab", "run.seed=1\n", "cannot carry the argument"),
        ("alpha slots=1", "ab", "run.sead=1", "did you mean run.seed"),
        ("alpha 8", "ab", "run.seed=1", "expected 'HOST slots=RANKS'"),
        ("alpha slots=1\nalpha slots=1", "ab", "run.seed=1", "names alpha twice"),
        ("# nothing", "ab", "run.seed=1", "names no host"),
    ],
)
def test_the_script_refuses_before_it_calls_a_host(tmp_path_factory, hosts, folder, word, message):
    require("pdsh")
    (place := tmp_path_factory.mktemp("plain") / folder).mkdir()
    (place / "hostfile").write_text(hosts)
    status, out, err = run("unshare", "--net", SCRIPT, "hostfile", "train", PUBLISHED, word, cwd=place)
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True)
