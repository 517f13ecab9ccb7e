"""What a sweep reads and writes in a run's folder: its state, its settings, and the lock on it."""

import errno
import fcntl
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from megadeep.checkpoint.files import named_failure, replace_file
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import read_or_empty
from megadeep.config.execution import is_execution_setting
from megadeep.config.loading import dotted, sections
from megadeep.errors import UserError
from megadeep.report.failures import cause_in_output
from megadeep.report.folders import SWEEP_LOG, SWEEP_SETTINGS
from megadeep.sweep.grid import Run

_CONFIG, _LOCK, _TRAINERS_LOCK = "sweep.yaml", ".sweep.lock", ".lock"
_TAIL_BYTES = 1 << 20

State = Literal["waiting", "queued", "running", "stopped", "failed", "diverged", "done"]


class Status(NamedTuple):
    state: State
    step: int | None = None
    valid_loss: float | None = None  # at that step

    @property
    def is_final(self) -> bool:
        """Whether the run has its result. One that diverged would do the same again."""
        return self.state in ("done", "diverged")


def status_of(run: Run) -> Status:
    """Reads how the run's last start ended. The logs cannot tell a run that failed from a stopped one."""
    events = list(_records(read_or_empty(run.folder, "events.jsonl")))
    turns = [event for event in events if event.get("event") in ("start", "stop", "end")]
    if not turns:
        return Status("waiting")
    last, metrics = turns[-1], [{}, *_records(_tail(run.folder / "metrics.jsonl"))][-1]
    state: State = "stopped"
    limit = run.config.train.stop_after
    if last.get("reason") == "spike":
        state = "diverged"
    elif last["event"] == "end" or (last["event"] == "stop" and last["step"] == limit):
        uploads = [event["step"] for event in events if event.get("event") == "upload"]
        state = "stopped" if run.config.checkpoint.mirror and last["step"] not in uploads else "done"
    return Status(state, metrics.get("step"), metrics.get("valid_loss"))


def last_error(run: Run) -> str:
    """Returns the line of the run's log that best says why its last start failed."""
    output = _tail(run.folder / SWEEP_LOG).decode(errors="replace")
    return cause_in_output(output) or output.strip().rpartition("\n")[2]


def refuse_other_settings(run: Run, in_use: bool = False) -> None:
    """Refuses a folder that holds another experiment. One with nothing to lose may take new settings."""
    status, saved = status_of(run), Store(run.folder).steps()
    if not (in_use or status.is_final or saved):
        return
    try:
        before = dict(json.loads(read_or_empty(run.folder, SWEEP_SETTINGS)))
    except (ValueError, TypeError):
        if status.state == "waiting" and not saved:
            return  # Another sweep has only just claimed it.
        raise UserError(
            f"{run.folder} holds a run that no sweep began; move it, or give another --out"
        ) from None
    for key, value in _experiment(run).items():
        if (was := before.get(key, _default(key))) != value:
            raise UserError(
                f"{run.folder} holds a run with {key}={json.dumps(was)}, but this command gives "
                f"{json.dumps(value)}. Set it back, give another --out, or delete that folder. To keep both "
                "runs in one sweep, give the new value with --vary, which puts it in the folder's name"
            )
    limit, trained = run.config.train.stop_after, max([*saved, status.step or 0])
    if limit is not None and trained > limit:
        raise UserError(f"{run.folder} has trained {trained:,} steps, more than train.stop_after={limit}")


def prepare(run: Run) -> list[str]:
    """Writes the run's settings to its folder, and returns the arguments for `megadeep train`.

    The caller holds the run's claim.
    """
    replace_file(run.folder / SWEEP_SETTINGS, json.dumps(_experiment(run), indent=2).encode() + b"\n")
    replace_file(run.folder / _CONFIG, run.config_text().encode())
    return [str(run.folder / _CONFIG), *run.overrides]


def claim(run: Run) -> BinaryIO | None:
    """Locks the run's folder against other sweeps, until the returned file is closed.

    Returns None if another sweep has the run, or if any job is training in it.
    """
    with named_failure("write", run.folder):
        run.folder.mkdir(parents=True, exist_ok=True)
        file = open(run.folder / _LOCK, "ab")  # noqa: SIM115
    if _try_lock(file) and not _is_locked(run.folder / _TRAINERS_LOCK):
        return file
    file.close()
    return None


def is_claimed(run: Run) -> bool:
    return _is_locked(run.folder / _LOCK) or _is_locked(run.folder / _TRAINERS_LOCK)


def _is_locked(path: Path) -> bool:
    with suppress(OSError), open(path, "r+b") as file:
        return not _try_lock(file)
    return False


def _try_lock(file: BinaryIO) -> bool:
    """Whether nobody else holds the lock. On a file system without locks, `megadeep train` warns."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EWOULDBLOCK, errno.EACCES)
    return True


def _experiment(run: Run) -> dict[str, Any]:
    """Returns the settings that make this run the experiment that it is, by dotted key."""

    def bound(values: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if not is_execution_setting(k)}

    settings = run.config.model_dump(mode="json")
    phases = [phase | {"set": bound(phase["set"])} for phase in settings["phases"]]
    return bound(dotted(settings)) | {"phases": phases}


def _default(key: str) -> Any:
    """The value that a key had for a run which began before megadeep gained that key."""
    section, _, name = key.partition(".")
    default = sections()[section].model_fields[name].get_default(call_default_factory=True) if name else []
    return json.loads(json.dumps(default, default=str))


def _records(content: bytes) -> Iterator[dict[str, Any]]:
    for line in content.splitlines():
        with suppress(ValueError, TypeError):  # A crash may leave half a line.
            yield dict(json.loads(line))


def _tail(path: Path) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()
    return b""
