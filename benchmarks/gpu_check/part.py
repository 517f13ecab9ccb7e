"""What a part of the check works with: its folders, its processes and its deadline."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check.host import Host
from benchmarks.gpu_check.sizes import Sizes
from benchmarks.runs import PUBLISHED, Settings, events, words

CHECKOUT = Path(__file__).parents[2]
_POLL_SECONDS = 0.1
_NOT_KEPT = shutil.ignore_patterns("checkpoints", "profile", ".*")
# With these, a job would take itself for a launcher's rank. enroot sets them even for a single task.
_LAUNCHER_VARIABLES = re.compile(r"RANK|WORLD_SIZE|LOCAL_.*|MASTER_.*|SLURM_STEP_NUM_TASKS")


class Failed(Exception):
    """The message says what is wrong, in one line."""


class Skipped(Exception):
    """The part does not apply to this host. The message says why."""


class Options(NamedTuple):
    host: Host
    sizes: Sizes
    text: str  # data.train
    bundle: Path | None
    python: Path  # the scratch environment's, if there is a bundle


class Job(NamedTuple):
    name: str
    process: subprocess.Popen[bytes]
    output: Path
    errors: Path

    def last_line(self, of_errors: bool) -> str:
        """Of the preferred stream or, if that is empty, of the other."""
        paths = (self.errors, self.output) if of_errors else (self.output, self.errors)
        texts = [path.read_text(errors="replace").strip() for path in paths]
        return (texts[0] or texts[1]).rpartition("\n")[2][:300]


@dataclass
class Part:
    options: Options
    out: Path  # for logs and figures
    scratch: Path  # for run folders, whose checkpoints are not worth keeping
    deadline: float
    figures: dict[str, Any] = field(default_factory=dict)  # These are reported even if the part then fails.
    _jobs: list[Job] = field(default_factory=list)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def start(self, name: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Job:
        """Starts Python in the checkout."""
        command = [str(word) for word in (self.options.python, *arguments)]
        paths = self.out / f"{name}.out", self.out / f"{name}.err"
        threads = {"OMP_NUM_THREADS": str(min(4, len(os.sched_getaffinity(0))))}  # Jobs run side by side.
        inherited = {
            key: value for key, value in os.environ.items() if not _LAUNCHER_VARIABLES.fullmatch(key)
        }
        with open(self.out / "commands.txt", "a") as commands:
            print(f"{name}: {shlex.join(command)}", file=commands)
        with open(paths[0], "wb") as output, open(paths[1], "wb") as errors:
            process = subprocess.Popen(
                command,
                cwd=CHECKOUT,
                env=threads | inherited | dict(environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        self._jobs.append(Job(name, process, *paths))
        return self._jobs[-1]

    def overrides(self, run: str, settings: Settings) -> list[str]:
        shared = {"run.dir": self.scratch / run, "run.device": "cuda", "data.train": self.options.text}
        return words(shared | {"run.kernels": "native", "data.valid": 0, "train.eval_every": 0} | settings)

    def train(
        self, run: str, settings: Settings, config: str = PUBLISHED, name: str = "", **options: Any
    ) -> Job:
        """Starts `megadeep train` in the run folder `scratch / run`."""
        arguments = "-m", "megadeep", "train", config, *self.overrides(run, settings)
        return self.start(name or run, *arguments, **options)

    def wait(self, *jobs: Job, until: Callable[[], bool] = lambda: False) -> None:
        """For all to succeed, or else until the condition holds, which ends them."""
        while not until():
            for job in jobs:
                if status := job.process.poll():
                    raise Failed(f"{job.name} ended with status {status}: {job.last_line(of_errors=True)}")
            if not (running := [job.name for job in jobs if job.process.returncode is None]):
                return
            if self.is_late:
                raise Failed(f"out of time, waiting for {', '.join(running)}")
            time.sleep(_POLL_SECONDS)
        for job in jobs:
            self._end(job)

    def run(self, name: str, *arguments: object, **options: Any) -> str:
        """Returns the standard output."""
        self.wait(job := self.start(name, *arguments, **options))
        return job.output.read_text(errors="replace")

    def close(self) -> None:
        """Ends whatever still runs, and keeps the runs' logs."""
        for job in list(self._jobs):
            self._end(job)
        shutil.copytree(self.scratch, self.out, ignore=_NOT_KEPT, dirs_exist_ok=True)
        self._note_kernels()

    def _note_kernels(self) -> None:
        """What the GPU runs said that they use."""
        starts = []
        for log in sorted(self.scratch.glob("*/events.jsonl")):
            with suppress(ValueError):  # A run that was killed may leave half a line.
                starts += [start for start in events(log.parent, "start") if start["device"] == "cuda"]
        for key in ("kernels", "attention") if starts else ():
            self.figures[key] = " / ".join(dict.fromkeys(start[key] for start in starts))

    def _end(self, job: Job) -> None:
        with suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.wait()
        self._jobs.remove(job)
