"""launch/slurm.sh under a real one-node Slurm, which lives in namespaces of its own."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.cluster.hosts import require
from tests.commands import logged_steps, run, started, wait_until
from tests.runs import column, events, overrides

SCRIPT = Path(__file__).parents[2] / "launch/slurm.sh"
SETTINGS = """ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=node Default=YES
"""
BOOT = """hostname node; ip link set lo up; mount -t tmpfs none /run; mount --bind {folder}/hosts /etc/hosts
ip link add eth0 type veth peer eth1; ip address add 10.77.0.1/24 dev eth0; ip link set eth0 up
mungekey --create --keyfile={folder}/munge.key
munged --force --key-file={folder}/munge.key --socket={folder}/munge.socket --pid-file=/run/munge.pid \
    --log-file={folder}/munge.log --seed-file=/run/munge.seed
slurmctld -D & slurmd -D & wait"""


@pytest.fixture
def slurm(tmp_path_factory):
    require("ip", "nsenter", "munged", "slurmctld", "slurmd", "sbatch")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "hosts").write_text("127.0.0.1 localhost node\n")
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    isolated = ["unshare", "--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    path = {"PATH": f"{os.defpath}:/usr/sbin:/sbin"}
    with started(*isolated, "sh", "-ec", BOOT.format(folder=folder), env=env | path, **quiet) as node:
        wait_until(lambda: (folder / "node.log").exists(), node, 30)
        first = psutil.Process(node.pid).children()[0]

        def call(*words, cwd=folder, **variables):
            inside = ["nsenter", f"--target={first.pid}", "--net", "--uts", "--mount", "--pid", "--wd=."]
            return run(*inside, *words, env=env | variables, cwd=cwd, timeout=60)[1].strip()

        try:
            wait_until(lambda: call("sinfo", "-h", "-o", "%t") == "idle", node, 40, pause=0.5)
        except AssertionError:
            pytest.skip(f"Slurm does not start here: {(folder / 'node.log').read_text()[-300:]}")
        call.processes = lambda: first.children(recursive=True)
        yield call


def test_the_job_requeues_before_its_time_limit_and_after_a_failure(slurm, tmp_path):
    folder = tmp_path / "a run"
    words = overrides(folder, {"parallel.pipeline": 2, "train.steps": 10**6, "checkpoint.every": 0})
    # With a limit of ten minutes, Slurm's own warning comes at its first check, within half a minute.
    options = ["--parsable", "--ntasks=2", "--time=11", "--signal=B:USR1@615"]
    job = slurm("sbatch", *options, SCRIPT, "tiny", *words, cwd=tmp_path, RESTARTS="1")
    output = tmp_path / f"slurm-{job}.out"

    def starts_again(count):
        wait_until(lambda: slurm("squeue", "-h", "-o", "%T") == "PENDING", pause=0.5)
        # Not at once: Slurm refuses a start in the second in which it revoked the last one's credential.
        slurm("scontrol", "update", f"jobid={job}", "starttime=now+2", "timelimit=60")
        wait_until(lambda: len(events(folder, "start")) == count, pause=0.5)
        wait_until(lambda: logged_steps(folder) > events(folder, "stop")[0]["step"])

    wait_until(lambda: logged_steps(folder) and events(folder, "stop"), pause=0.5)
    (stop,) = events(folder, "stop")
    assert stop["reason"] == "SIGUSR1"
    starts_again(2)
    next(p for p in slurm.processes() if p.name() == "megadeep" and p.environ()["SLURM_PROCID"] == "1").kill()
    starts_again(3)
    (folder / "STOP").touch()
    wait_until(lambda: not slurm("squeue", "-h"), pause=0.5)

    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), output.read_text()
    assert "rank 1 on node stopped answering" in output.read_text()
    assert [event["step"] for event in events(folder, "resume")] == [stop["step"]] * 2
    assert column(folder, "step") == list(range(1, logged_steps(folder) + 1))
