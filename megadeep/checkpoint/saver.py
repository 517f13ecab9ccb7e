"""Saving from all ranks, in the background. A checkpoint gets its name only when it is whole on disk."""

import errno
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from megadeep.checkpoint import host_memory
from megadeep.checkpoint.files import named_failure
from megadeep.checkpoint.manifest import write_manifest
from megadeep.checkpoint.rank_file import Contribution, RankFile, State, merged
from megadeep.checkpoint.store import Store
from megadeep.config.training import CheckpointConfig
from megadeep.errors import RunError
from megadeep.garbage import without_collections
from megadeep.optim.state import OptimizerShard
from megadeep.world import World

_SLOWEST_WRITE = timedelta(hours=4)
_SHARE_OF_FREE_MEMORY = 0.8


class Saved(NamedTuple):
    step: int
    path: Path
    mode: str
    pause_seconds: float
    seconds: float


class Saver:
    """Writes a run's checkpoints. Its methods are collective. `on_saved` runs on rank 0, in any thread."""

    def __init__(
        self,
        store: Store,
        config: CheckpointConfig,
        optimizer_shards: list[OptimizerShard],
        tokenizer_definition: str | None,
        world: World,
        on_saved: Callable[[Saved], None],
    ) -> None:
        self.store, self.config, self.on_saved = store, config, on_saved
        self.tokenizer_definition = tokenizer_definition
        self.file = RankFile(world.rank, optimizer_shards)
        self.world = world.side_channel(_SLOWEST_WRITE)
        self.token = self.world.on_leader(lambda: uuid.uuid4().hex[:8])
        shares = self.world.all_gather((socket.gethostname(), self.file.state_bytes))
        self.copy_bytes_on_host = sum(size for host, size in shares if host == socket.gethostname())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def close(self) -> None:
        """Lets a save in progress end, and gives back its thread."""
        self._thread.shutdown()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def save(self, content: dict[str, Any], final: bool = False) -> None:
        """Returns once training may go on. A `final` save makes no copy, as nothing overlaps it.

        `content` has the manifest's fields, but for those that describe the files.
        """
        started = time.monotonic()
        self.wait()
        if not final:
            self.prepare()
            self.wait()
        if final or not self.file.has_copy:
            self._write(content, self.file.live, started, None)
        else:
            snapshot = self.file.snapshot()
            pause = time.monotonic() - started
            self._pending = self._thread.submit(self._write, content, snapshot, started, pause)

    def prepare(self) -> None:
        """Take the memory for background saves, if it is free. Call it once training has taken its own."""
        if self._pending is None and not self.file.has_copy and self._copy_fits():
            self._pending = self._thread.submit(self.file.reserve_copy)

    def _copy_fits(self) -> bool:
        if self.config.mode != "auto":
            return self.config.mode == "background"
        # Decided jointly, before any rank's copy takes the memory that another one is measuring.
        lacking = self.copy_bytes_on_host > _SHARE_OF_FREE_MEMORY * host_memory.available_bytes()
        return not self.world.max([lacking])[0]

    @without_collections()
    def _write(
        self,
        content: dict[str, Any],
        state: State,
        started: float,
        pause: float | None,
    ) -> None:
        step = content["step"]
        scratch = self.store.scratch(step, self.token)
        try:
            contribution = self.world.together(lambda: self._write_own(scratch, state))
            contributions = self.world.gather(contribution)
            self.world.on_leader(lambda: self._commit(scratch, content, contributions))
        except RunError as error:
            if self.world.leads:
                shutil.rmtree(scratch, ignore_errors=True)
            full = os.strerror(errno.ENOSPC) in str(error) or os.strerror(errno.EDQUOT) in str(error)
            lower = ", or start again with a lower checkpoint.keep" if self.config.keep > 1 else ""
            advice = f"; free some space{lower}" if full else ""
            error.args = (f"step {step} was not saved: {error}. Earlier checkpoints are untouched{advice}",)
            raise
        seconds = time.monotonic() - started
        mode = "stream" if pause is None else "background"
        saved = Saved(step, self.store.path(step), mode, pause or seconds, seconds)
        self.world.on_leader(lambda: self.on_saved(saved))

    def _write_own(self, scratch: Path, state: State) -> Contribution:
        with named_failure("create", scratch):
            for folder in (scratch.parent, scratch):  # Never the run folder, which may have been moved.
                folder.mkdir(exist_ok=True)
        return self.file.write(scratch, state)

    def _commit(self, scratch: Path, content: dict[str, Any], contributions: list[Contribution]) -> None:
        files, tensors = merged(contributions)
        self._check_visible(scratch, files)
        definition = None if self.tokenizer_definition is None else self.tokenizer_definition.encode()
        write_manifest(scratch, content, files, tensors, definition)
        self.store.commit(scratch, content["step"])

    @staticmethod
    def _check_visible(scratch: Path, files: dict[str, dict[str, Any]]) -> None:
        # Listing the folder also refreshes what an NFS client knows of it.
        with named_failure("list", scratch):
            missing = files.keys() - {path.name for path in scratch.iterdir()}
        if missing:
            raise RunError(f"rank 0 does not see {scratch / min(missing)}; all hosts must share run.dir")
