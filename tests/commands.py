"""The `megadeep` command, in this process or as real processes."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from megadeep.cli.main import main

MEGADEEP = [sys.executable, "-m", "megadeep"]
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


def call(capsys, *words):
    """Exit status, standard output and standard error."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(word) for word in words])
    return exit_info.value.code, *capsys.readouterr()


def run(*command, timeout=400, **options):
    with started(*command, **options) as process:
        out, err = process.communicate(timeout=timeout)
    return process.returncode, out, err


@contextmanager
def started(*command, env=None, **options):
    """A job in a process group of its own, which is ended afterwards whatever happens."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    words = [str(word) for word in command]
    with subprocess.Popen(words, env=ENVIRONMENT | (env or {}), start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def wait_until(condition, process=None, timeout=200, pause=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def logged_steps(folder):
    metrics = Path(folder, "metrics.jsonl")
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def ranks_of(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [member for member in family if any(word.startswith("--local_rank") for word in member.cmdline())]
