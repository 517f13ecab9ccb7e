"""Submits a sweep's runs as a Slurm job array, in which each task is launch/slurm.sh for one run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from megadeep.checkpoint.files import named_failure
from megadeep.checkpoint.url import read_or_empty
from megadeep.errors import RunError, UserError
from megadeep.report.folders import SWEEP_LOG
from megadeep.sweep import folder
from megadeep.sweep.grid import Run

_JOB_FILE = "slurm-job"
_MOST_TASKS = 500  # in one array: below Slurm's default MaxArraySize, and the usual limit on open files
_PACKAGE = Path(__file__).resolve().parent.parent


def check_submission(options: Sequence[str]) -> None:
    if shutil.which("sbatch") is None:
        raise UserError("--slurm needs Slurm's sbatch, which is not on the PATH")
    if any(re.match(r"--array|-a", option) for option in options):
        raise UserError("--sbatch cannot hold --array, which the sweep sets; --jobs limits the runs at once")


def in_the_queue(runs: Sequence[Run]) -> dict[str, folder.State]:
    """Returns the state of each run whose job Slurm still has, by the run's name."""
    jobs = {run.name: read_or_empty(run.folder, _JOB_FILE).decode().strip() for run in runs}
    if not any(jobs.values()) or shutil.which("squeue") is None:
        return {}
    # Not --jobs, which fails once Slurm has forgotten the job.
    listing = _call(["squeue", "--all", "--array", "--noheader", "--format=%F_%K %T"])
    states = dict(line.strip().partition(" ")[::2] for line in listing.splitlines())
    return {
        name: "running" if states[job] == "RUNNING" else "queued"
        for name, job in jobs.items()
        if job in states
    }


def submit(runs: Sequence[Run], options: Sequence[str], jobs: int | None, say: Callable[[str], None]) -> None:
    """Submits the runs that no job has. Each number of ranks gets an array of its own."""
    by_ranks = defaultdict(list)
    for run in runs:
        by_ranks[run.ranks].append(run)
    for same_size in by_ranks.values():
        for first in range(0, len(same_size), _MOST_TASKS):
            with ExitStack() as claims:
                ours = []
                for run in same_size[first : first + _MOST_TASKS]:
                    if claim := folder.claim(run):
                        claims.enter_context(claim)
                        ours.append(run)
                queued = in_the_queue(ours)  # Another copy of the command may have been quicker.
                if ours := [run for run in ours if run.name not in queued]:
                    job = _submit_array(ours, options, jobs)
                    say(f"submitted {len(ours)} run(s) as the job array {job}; `scancel {job}` stops them")


def _submit_array(runs: Sequence[Run], options: Sequence[str], jobs: int | None) -> str:
    out = runs[0].folder.parent
    command = ["sbatch", "--parsable", f"--array=0-{len(runs) - 1}" + f"%{jobs}" * bool(jobs)]
    command += [f"--job-name={out.name}", f"--output={str(out).replace('%', '%%')}/slurm-%A.out"]
    if not any(re.match(r"--ntasks|-n", option) for option in options):
        command.append(f"--ntasks={runs[0].ranks}")
    answer = _call([*command, *options], _script(runs))
    if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):  # A cluster's name may follow.
        raise RunError(f"sbatch has not named a job, but said: {answer.strip() or 'nothing'}")
    for task, run in enumerate(runs):
        with named_failure("write", run.folder / _JOB_FILE):
            (run.folder / _JOB_FILE).write_text(f"{found[1]}_{task}\n")
    return found[1]


def _script(runs: Sequence[Run]) -> str:
    """Returns launch/slurm.sh, with lines after its #SBATCH options that choose the task's arguments."""
    # An install carries the launch folder inside the package. In a checkout it lies beside the package.
    path = (_PACKAGE if (_PACKAGE / "launch").is_dir() else _PACKAGE.parent) / "launch/slurm.sh"
    with named_failure("read", path):
        head, body = re.split(r"\n(?!#)", path.read_text(), maxsplit=1)
    lines = [head, "case $SLURM_ARRAY_TASK_ID in"]
    for task, run in enumerate(runs):
        folder.refuse_other_settings(run)
        log = shlex.quote(str(run.folder / SWEEP_LOG))
        lines.append(f"{task}) set -- {shlex.join(folder.prepare(run))}; exec >>{log} 2>&1 ;;")
    lines += ["esac", r'printf "\n$ megadeep train %s\n" "${*@Q}"']
    installed = shutil.which("megadeep", path=os.path.dirname(sys.executable))
    if installed and not os.environ.get("MEGADEEP") and not os.environ.get("CONTAINER_IMAGE"):
        lines.append(f"MEGADEEP={shlex.quote(installed)}")  # The environment need not be activated.
    return "\n".join([*lines, body])


def _call(command: Sequence[str], text: str = "") -> str:
    # A user's SQUEUE_STATES or SQUEUE_PARTITION would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(command, input=os.fsencode(text), capture_output=True, env=environment)
    complaint = done.stderr.decode(errors="replace")
    if done.returncode:
        raise RunError(f"{command[0]} failed: {' '.join(complaint.split())}")
    sys.stderr.write(complaint)
    return done.stdout.decode(errors="replace")
