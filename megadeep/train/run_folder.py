"""The run folder's lock, config and logs. Only the leader writes them."""

import errno
import fcntl
import json
import math
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from megadeep.checkpoint.files import named_failure
from megadeep.config import yaml_text
from megadeep.config.whole import Config
from megadeep.errors import UserError

_LOCK_PATIENCE_SECONDS = 3  # a job that was just killed takes a moment to end
_CONFIG_HEADER = "# The settings of this run's latest start. `megadeep train` accepts this file as it is.\n"


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._writing = threading.Lock()  # The saver's thread writes events too.

    def append(self, *records: dict[str, Any]) -> None:
        if not records:
            return
        lines = "".join(json.dumps(_finite(record), allow_nan=False) + "\n" for record in records).encode()
        with self._writing, named_failure("write", self.path):
            self._file = self._file or open(self.path, "ab")  # noqa: SIM115
            self._file.write(lines)
            self._file.flush()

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


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.logs = path, path / "logs"
        self.stop_file = path / "STOP"
        self.metrics, self.events = JsonLines(path / "metrics.jsonl"), JsonLines(path / "events.jsonl")
        self.layers = JsonLines(path / "layers.jsonl")
        self._lock: int | None = None

    def claim(self, warn: Callable[[str], None]) -> None:
        """The kernel holds the lock for this process, so it ends with the process, however that ends."""
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written: {error.strerror}") from None
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while not self._try_lock(self._lock, warn):
            if time.monotonic() > deadline:
                holder = os.pread(self._lock, 200, 0).decode(errors="replace").strip()
                raise UserError(f"another job ({holder}) is training in run.dir={self.path}")
            time.sleep(0.1)
        with named_failure("write", self.path / ".lock"):
            os.ftruncate(self._lock, 0)
            os.write(self._lock, f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def _try_lock(self, lock: int, warn: Callable[[str], None]) -> bool:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                return False
            warn(f"{self.path} cannot be locked ({error.strerror}); make sure that no other job trains in it")
        return True

    def new_failure_notice(self) -> Path:
        """A name for this start alone: a rank of an earlier job may still be about to fail."""
        return self.logs / f"failure-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"

    def write_config(self, config: Config) -> None:
        path, scratch = self.path / "config.yaml", self.path / ".config.yaml.incomplete"
        with named_failure("write", path):
            scratch.write_text(
                _CONFIG_HEADER + yaml_text.dump(config.model_dump(mode="json")), encoding="utf-8"
            )
            if path.exists() and not path.read_bytes().startswith(_CONFIG_HEADER.encode()):
                path.rename(self.path / f"config.{time.strftime('%Y%m%d-%H%M%S')}.yaml")  # The user's own.
            scratch.rename(path)

    def rewind(self, step: int) -> int:
        """Drop the logged steps that will be trained again, and say how many."""
        self.events.rewind()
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
        self.metrics.sync()
        self.layers.sync()

    def event(self, event: str, step: int, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"event": event, "step": step, "time": now, **details})
