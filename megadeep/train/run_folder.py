"""Manages the run folder's lock, identity, config and logs. Only rank 0 writes them."""

import errno
import fcntl
import json
import math
import mmap
import os
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from megadeep.checkpoint.files import named_failure, replace_file
from megadeep.checkpoint.identity import RUN_FILE, Identity
from megadeep.checkpoint.run_config import HEADER, config_text
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import read_or_empty
from megadeep.config.whole import Config
from megadeep.errors import RunError, UserError
from megadeep.runtime.agreement import check_shared
from megadeep.runtime.backlog import Backlog
from megadeep.runtime.session import Session

_VITAL = ("events.jsonl", "checkpoints")
_LOCK_PATIENCE_SECONDS = 3  # a job that was just killed takes a moment to end
_REMOTE_LOCK_PATIENCE_SECONDS = 180  # a file server takes minutes to give up on a host that has crashed


class JsonLines:
    """A log with one JSON object on each line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._writing = threading.Lock()  # The saver's thread writes events too.

    def append(self, *records: dict[str, Any]) -> None:
        if not records:
            return
        lines = "".join(json.dumps(finite(record), allow_nan=False) + "\n" for record in records).encode()
        if self._file is None:
            self.rewind()
        with self._writing, named_failure("write", self.path):
            self._file = self._file or open(self.path, "ab")  # noqa: SIM115
            self._file.write(lines)
            self._file.flush()

    def last(self) -> dict[str, Any]:
        """Returns the last record, or an empty dict if there is none."""
        with suppress(OSError, ValueError), open(self.path, "rb") as file:
            return dict(json.loads(b"".join(deque(file, maxlen=1))))
        return {}

    def close(self) -> None:
        with suppress(OSError):
            if self._file is not None:
                self._file.close()
        self._file = None

    def sync(self) -> None:
        if self._file is not None:
            with named_failure("write", self.path):
                os.fsync(self._file.fileno())

    def rewind(self, step: float = math.inf) -> bytes:
        """Cut off, and return, the last lines that are after `step` or were left unfinished."""
        if not self.path.exists() or not self.path.stat().st_size:
            return b""
        with self._writing, named_failure("write", self.path), open(self.path, "r+b") as file:
            with mmap.mmap(file.fileno(), 0) as content:
                end = len(content)
                while end:
                    start = content.rfind(b"\n", 0, end - 1) + 1
                    if _is_whole_and_not_after(content[start:end], step):
                        break
                    end = start
                cut = content[end:]
            file.truncate(end)
        return cut


def _is_whole_and_not_after(line: bytes, step: float) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except ValueError:  # What a crash leaves.
        return False
    except (KeyError, TypeError):  # Someone else's line.
        return True


def finite(value: Any) -> Any:
    """Replaces each NaN and infinity in `value` with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    """A run's files other than its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path, self.logs = path, path / "logs"
        self.stop_file = path / "STOP"
        self.metrics, self.events = JsonLines(path / "metrics.jsonl"), JsonLines(path / "events.jsonl")
        self.layers = JsonLines(path / "layers.jsonl")
        self._lock_file = path / ".lock"
        self._lock: int | None = None
        self._seen: set[str] = set()
        self.backlog = Backlog("run-folder")  # A slow disk must not delay rank 0, and so all ranks.
        self.gone = self.has_stop_file = False  # at the last `look`

    def checkpoint(self, step: int) -> Path:
        return Store(self.path).path(step)

    def lock_if_present(self, session: Session) -> None:
        """Locks an existing run folder, so that it cannot change while the resume is planned. Collective."""
        warn = session.console.warn
        session.world.on_leader(lambda: self._take_lock(warn) if self._lock_file.is_file() else None)

    def enter(self, session: Session, identity: Identity) -> None:
        """Claims the folder for this job, and sends the ranks' logs and failure report there. Collective."""
        world, console, hosts = session.world, session.console, session.hosts
        world.on_leader(lambda: self._claim(identity, console.warn))
        check_shared(self.path, world)
        remote = next((rank for rank, host in enumerate(hosts) if host != hosts[0]), None)
        if world.max([world.rank == remote and self._lock_is_free()])[0]:
            console.warn(
                f"locks on {self.path} hold within one host only; make sure that no other job trains in it"
            )
        diversion = console.diverting_chatter(self.logs / f"rank-{world.rank}.log")
        world.together(lambda: session.resources.enter_context(diversion))
        # The name is unique to this job, because a rank of an earlier job may still be about to fail.
        name = f"failure-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.log"
        session.failures.notice = world.on_leader(lambda: self.logs / name)

    def _claim(self, identity: Identity, warn: Callable[[str], None]) -> None:
        if self._lock is None:
            is_overtaken = self._lock_file.exists()
            self._take_lock(warn)
            if is_overtaken:
                raise UserError(f"another job has begun in run.dir={self.path} while this one was starting")
        assert self._lock is not None
        with suppress(OSError):  # On a full disk, the run must get as far as pruning.
            os.ftruncate(self._lock, 0)
            os.write(self._lock, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        self.write_identity(identity)

    def _take_lock(self, warn: Callable[[str], None]) -> None:
        """Takes an `flock` on the folder. The operating system releases it however this process ends."""
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written: {error.strerror}") from None
        began, host, told = time.monotonic(), socket.gethostname(), False
        while not self._try_lock(self._lock, warn):
            holder = os.pread(self._lock, 200, 0).decode(errors="replace").strip()
            remote = " on " in holder and not holder.endswith(f" on {host}")
            waited, problem = (
                time.monotonic() - began,
                f"another job ({holder}) is training in run.dir={self.path}",
            )
            if waited > _LOCK_PATIENCE_SECONDS and not remote:
                raise UserError(problem)
            if waited > _REMOTE_LOCK_PATIENCE_SECONDS:
                raise RunError(f"{problem}, or that host has crashed and its lock is not yet released")
            if waited > _LOCK_PATIENCE_SECONDS and not told:
                warn(f"{problem}; waiting up to {_REMOTE_LOCK_PATIENCE_SECONDS} s, in case it has crashed")
                told = True
            time.sleep(0.1)

    def _lock_is_free(self) -> bool:
        """Whether a rank on another host can take the lock that rank 0 holds, as some mounts allow."""
        with suppress(OSError), open(self._lock_file, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def look(self) -> None:
        """Checks whether the folder has vanished, and whether it holds a STOP file."""
        self.gone, self.has_stop_file = self.gone or self._is_gone(), self.stop_file.exists()

    def _is_gone(self) -> bool:
        """Whether the folder that this process claimed has been moved, deleted, emptied or replaced."""
        assert self._lock is not None
        present = {name for name in _VITAL if os.path.lexists(self.path / name)}
        lost, self._seen = self._seen - present, self._seen | present
        try:
            return bool(lost) or not os.path.samestat(os.fstat(self._lock), os.stat(self._lock_file))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def close(self) -> None:
        self.backlog.close()
        for log in (self.metrics, self.events, self.layers):
            log.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _try_lock(self, lock: int, warn: Callable[[str], None]) -> bool:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                return False
            warn(f"{self.path} cannot be locked ({error.strerror}); make sure that no other job trains in it")
        return True

    def write_identity(self, identity: Identity) -> None:
        replace_file(self.path / RUN_FILE, identity.model_dump_json(indent=2).encode() + b"\n")

    def write_config(self, config: Config) -> None:
        path = self.path / "config.yaml"
        with named_failure("write", path):
            if path.exists() and not path.read_bytes().startswith(HEADER.rstrip().encode()):
                path.rename(self.path / f"config.{time.strftime('%Y%m%d-%H%M%S')}.yaml")  # The user's own.
        replace_file(path, config_text(config).encode())

    def take_logs(self, read: Callable[[str], bytes]) -> None:
        """Restores missing log lines from the mirror's copy. `read` returns a file of that copy by name."""
        metrics, events = read(self.metrics.path.name), read(self.events.path.name).splitlines(keepends=True)
        own = read_or_empty(self.path, self.events.path.name).splitlines(keepends=True)
        whole_lines = dict.fromkeys(line for line in (*events, *own) if line.endswith(b"\n"))
        replace_file(self.events.path, b"".join(whole_lines))
        if len(metrics) > len(read_or_empty(self.path, self.metrics.path.name)):
            replace_file(self.metrics.path, metrics)

    def rewind(self, step: int) -> int:
        """Drop the logged steps that will be trained again, and say how many."""
        self.backlog.wait()
        self.layers.rewind(step)
        if discarded := self.metrics.rewind(step):
            kept = self.logs / "discarded-metrics.jsonl"
            with named_failure("write", kept), open(kept, "ab") as file:
                file.write(discarded.rstrip(b"\n") + b"\n")
        return discarded.count(b"\n")

    def remove_stop_file(self) -> None:
        with named_failure("remove", self.stop_file):
            self.stop_file.rmdir() if self.stop_file.is_dir() else self.stop_file.unlink(missing_ok=True)

    def sync(self) -> None:
        self.backlog.wait()
        self.metrics.sync()
        self.layers.sync()

    def event(self, event: str, step: int, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"event": event, "step": step, "time": now, **details})
