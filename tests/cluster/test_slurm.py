"""launch/slurm.sh under a real one-node Slurm, which lives in namespaces of its own."""

import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.cluster.hosts import require
from tests.commands import ENVIRONMENT, logged_steps, run, started, wait_until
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
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=node Default=YES
"""
BOOT = """hostname node; ip link set lo up; mount -t tmpfs none /run; mount --bind {folder}/hosts /etc/hosts
ip link add eth0 type veth peer eth1; ip address add 10.77.0.1/24 dev eth0; ip link set eth0 up
mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5
mungekey --create --keyfile={folder}/munge.key
munged --force --key-file={folder}/munge.key --socket={folder}/munge.socket --pid-file=/run/munge.pid \
    --log-file={folder}/munge.log --seed-file=/run/munge.seed
slurmctld -D & slurmd -D & wait"""
# Notes its arguments and what Slurm gave it, then runs what follows the image.
APPTAINER = """#!/bin/bash
printf '%s\\n' "$CUDA_VISIBLE_DEVICES" "$SLURM_CPUS_PER_TASK" "$@" >"apptainer-$SLURM_PROCID"
exec "${@:8}"
"""


def program(folder, name, text):
    """Returns a PATH that has it."""
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return f"{folder}:{ENVIRONMENT['PATH']}"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    require("ip", "nsenter", "munged", "slurmctld", "slurmd", "sbatch")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-1]\n")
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
            return run(*inside, *words, env=env | variables, cwd=cwd, timeout=120)[1].strip()

        try:
            wait_until(lambda: call("sinfo", "-h", "-o", "%t") == "idle", node, 40, pause=0.5)
        except AssertionError:
            pytest.skip(f"Slurm does not start here: {(folder / 'node.log').read_text()[-300:]}")
        call.processes = lambda: first.children(recursive=True)
        yield call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "cpus"),
    [("--gpus-per-task=1 --exclusive", "4"), ("--gres=gpu:2 --gpu-bind=single:1 --cpus-per-task=3", "3")],
)
def test_each_rank_sees_all_gpus_and_has_its_share_of_cpus_in_apptainer(slurm, tmp_path, asked, cpus):
    variables = {"PATH": program(tmp_path, "apptainer", APPTAINER), "MEGADEEP": "true"}
    variables |= {"CONTAINER_IMAGE": "an image.sif", "CONTAINER_MOUNTS": "/data:/data"}
    options = ["--wait", "--ntasks=2", *asked.split()]
    slurm("sbatch", *options, SCRIPT, "tiny", "run.dir=a $b", cwd=tmp_path, **variables)
    assert [log.read_text() for log in tmp_path.glob("slurm-*.out")] == [""]
    container = ["exec", "--nv", "--bind", f"{tmp_path}:{tmp_path},/data:/data", "--pwd", str(tmp_path)]
    for rank in range(2):
        seen = (tmp_path / f"apptainer-{rank}").read_text().splitlines()
        assert seen == ["0,1", cpus, *container, "an image.sif", "true", "train", "tiny", "run.dir=a $b"]


def in_a_pretend_job(folder, status=0, **variables):
    """The script's status and output, where srun and scontrol only print how they were called."""
    program(folder, "scontrol", '#!/bin/sh\necho scontrol "$@"')
    path = program(folder, "srun", f'#!/bin/sh\necho "$LOCAL_WORLD_SIZE" "$@"; exit {status}')
    job = {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_NTASKS": "20"}
    job |= {"SLURM_TASKS_PER_NODE": "8(x2),4", "SLURM_JOB_CPUS_PER_NODE": "128,96(x2)"}
    status, out, err = run(SCRIPT, "tiny", cwd=folder, env=job | variables)
    return status, out + err


def test_under_pyxis_srun_gets_the_image_and_the_folder(tmp_path):
    variables = {"CONTAINER_IMAGE": "/images/m.sqsh", "SRUN_OPTIONS": "--label --mpi=none"}
    variables["SLURM_GPUS_PER_TASK"] = "1"
    assert in_a_pretend_job(tmp_path, **variables) == (
        0,
        "8 --wait=300 --gpu-bind=none --cpus-per-task=12 --container-image=/images/m.sqsh "
        f"--container-mounts={tmp_path}:{tmp_path} --container-workdir={tmp_path} --label --mpi=none "
        "megadeep train tiny\n",
    )
    status, output = in_a_pretend_job(tmp_path, CONTAINER_RUNTIME="docker", **variables)
    assert (status, "must be pyxis, apptainer or singularity" in output) == (2, True)


@pytest.mark.parametrize("variables", [{"SLURM_CPUS_PER_GPU": "6"}, {"SLURM_NTASKS": ""}])
def test_cpus_that_slurm_places_itself_are_left_alone(tmp_path, variables):
    assert in_a_pretend_job(tmp_path, **variables) == (0, " --wait=300 megadeep train tiny\n")


def test_a_mirror_that_is_down_requeues_the_job_without_restarts(tmp_path):
    assert "scontrol requeue 7" in in_a_pretend_job(tmp_path, 75)[1]


@pytest.mark.parametrize(("ranks", "seconds_left"), [("exit 1", 600), ("sleep 60", 61)])
def test_after_the_warning_the_job_is_requeued_whether_it_fails_or_lingers(tmp_path, ranks, seconds_left):
    program(tmp_path, "scontrol", '#!/bin/sh\necho "$@" >>requeued')
    program(tmp_path, "squeue", f"#!/bin/sh\necho $(($(date +%s) + {seconds_left}))")
    path = program(
        tmp_path, "srun", f"#!/bin/bash\ntrap '{ranks}' USR1; touch running; while :; do sleep 0.05; done"
    )
    with started(SCRIPT, "tiny", cwd=tmp_path, env={"PATH": path, "SLURM_JOB_ID": "7"}) as job:
        wait_until((tmp_path / "running").exists, job)
        job.send_signal(signal.SIGUSR1)
        requeued = tmp_path / "requeued"
        wait_until(lambda: requeued.exists() and requeued.read_text() == "requeue 7\n", timeout=30)


def test_a_task_of_an_array_requeues_only_itself(tmp_path):
    output = in_a_pretend_job(tmp_path, 75, SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="0")[1]
    assert output.endswith("scontrol requeue 7_0\n")


def test_a_fault_is_retried_so_many_times_and_a_mistake_never(tmp_path):
    outputs = [in_a_pretend_job(tmp_path, status, RESTARTS="2")[1] for status in (2, 1, 137, 1)]
    assert ["scontrol requeue 7" in output for output in outputs] == [False, True, True, False]


@pytest.mark.slow
def test_the_job_requeues_before_its_time_limit_and_after_a_failure(slurm, tmp_path):
    folder = tmp_path / "a run"
    endless = {"parallel.pipeline": 2, "train.steps": 10**6, "checkpoint.every": 0}
    words = overrides(folder, endless, {"run.silence_seconds": 20})
    options = ["--parsable", "--ntasks=2", "--time=60"]
    variables = {"PATH": program(tmp_path, "apptainer", APPTAINER), "CONTAINER_IMAGE": "image.sif"}
    job = slurm("sbatch", *options, SCRIPT, "tiny", *words, cwd=tmp_path, RESTARTS="1", **variables)
    output = tmp_path / f"slurm-{job}.out"

    def starts_again(count):
        wait_until(lambda: slurm("squeue", "-h", "-o", "%T") == "PENDING", pause=0.5)
        # Not at once: Slurm refuses a start in the second in which it revoked the last one's credential.
        slurm("scontrol", "update", f"jobid={job}", "starttime=now+2", "timelimit=60")
        wait_until(lambda: len(events(folder, "start")) == count, pause=0.5)
        wait_until(lambda: logged_steps(folder) > events(folder, "stop")[0]["step"])

    wait_until(lambda: logged_steps(folder), pause=0.5)
    # With under ten minutes left, Slurm's own warning comes at its next check, within half a minute.
    slurm("scontrol", "update", f"jobid={job}", "timelimit=9")
    wait_until(lambda: events(folder, "stop"), pause=0.5)
    (stop,) = events(folder, "stop")
    assert stop["reason"] == "SIGUSR1"
    starts_again(2)
    next(p for p in slurm.processes() if p.name() == "megadeep" and p.environ()["SLURM_PROCID"] == "1").kill()
    starts_again(3)
    (folder / "STOP").touch()
    wait_until(lambda: not slurm("squeue", "-h"), pause=0.5)

    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), output.read_text()
    assert re.search("rank 1 on node (stopped answering|has been silent)", output.read_text())
    assert [event["step"] for event in events(folder, "resume")] == [stop["step"]] * 2
    assert column(folder, "step") == list(range(1, logged_steps(folder) + 1))


SCRIPT_OF_A_USER = """import megadeep
config = megadeep.load_config("tiny", ["model.layers=2", "run.device=cpu", "train.steps=2", "data.valid=0"])
print("loss", megadeep.Trainer(config).fit().metrics["loss"])
"""


@pytest.mark.slow
def test_a_users_script_trains_under_srun(slurm, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT_OF_A_USER)
    out = slurm("srun", "--ntasks=2", "python", "script.py", cwd=tmp_path)
    assert events(tmp_path / "runs/tiny", "start")[0]["layout"]["data"] == 2
    assert out.count(f"loss {column(tmp_path / 'runs/tiny', 'loss')[1]}") == 2


@pytest.mark.slow
def test_a_sweep_submits_each_run_once_in_an_array_for_its_size(slurm, tmp_path):
    out = tmp_path / "100%j $x"
    words = ["megadeep", "sweep", "tiny", "--out", out, "--vary=parallel.data=1,2", "--slurm", "--jobs=1"]
    words.append("--sbatch=--hold --time=60")
    assert slurm(*words, cwd=tmp_path).count(" queued") == 2
    assert slurm(*words, "--seeds=2", cwd=tmp_path).count(" queued") == 4
    jobs = slurm("squeue", "-h", "--array", "-o", "%C %l %j").splitlines()
    assert sorted(jobs) == [f"{tasks} 1:00:00 {out.name}" for tasks in (1, 1, 2, 2)]
    assert not slurm(*words, "train.steps=7", cwd=tmp_path)  # Refused, though nothing is trained yet.

    slurm("scancel", f"--name={out.name}")
    words[-1] = "--sbatch=--wait"
    slurm(*words, cwd=tmp_path, MEGADEEP="echo")
    for ranks in (1, 2):
        folder = out / f"parallel.data={ranks},seed=0"
        command = f"train {folder}/sweep.yaml parallel.data={ranks} run.seed=0 run.dir={folder}"
        assert (folder / "train.log").read_text().splitlines()[2:] == [command] * ranks
    assert len(list(out.glob("slurm-*.out"))) == 2


@pytest.mark.slow
def test_a_run_of_a_sweep_requeues_alone_before_its_time_limit(slurm, tmp_path):
    endless = {"model.layers": 1, "train.steps": 10**6, "train.callbacks": ["tests.sweep.callbacks:Dawdles"]}
    words = [word for word in overrides("", endless) if not word.startswith("run.dir")]
    words = ["python", "-m", "megadeep", "sweep", "tiny", "--out=out", *words, "--seeds=2", "--slurm"]
    variables = {"PAUSE": "0.5", "PYTHONPATH": str(SCRIPT.parents[1])}
    job = re.search(r"job array (\d+)", slurm(*words, "--sbatch=--time=60", cwd=tmp_path, **variables))[1]
    first, last = (tmp_path / f"out/seed={seed}" for seed in range(2))
    wait_until(lambda: logged_steps(first) and logged_steps(last), pause=0.5)

    slurm("scancel", "--batch", "--signal=USR1", f"{job}_1")  # The last task has the array's own id.
    wait_until(lambda: slurm("squeue", "-h", "-j", f"{job}_1", "-o", "%T") == "PENDING", pause=0.5)
    table = slurm(*words, cwd=tmp_path)
    assert re.search(r"seed=0 +running.*\n +seed=1 +queued", table) and "submitted" not in table
    slurm("scontrol", "update", f"jobid={job}_1", "starttime=now+2")
    wait_until(lambda: logged_steps(last) > events(last, "stop")[0]["step"], pause=0.5)
    assert [len(events(each, "start")) for each in (first, last)] == [1, 2]

    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "-h"), pause=0.5)
    assert column(last, "step") == list(range(1, logged_steps(last) + 1))
