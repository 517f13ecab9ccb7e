"""`checkpoint.mirror`: uploads beside the training, and the way back from them."""

import math
import time
import uuid
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megadeep.checkpoint.files import named_failure
from megadeep.checkpoint.manifest import MANIFEST, DamagedCheckpoint, read_manifest
from megadeep.checkpoint.mirror import RUN_ID, Mirror
from megadeep.checkpoint.url import Url
from megadeep.errors import RunError, UserError
from megadeep.runtime.retrying import SECONDS_BETWEEN_WARNINGS, Retrying
from megadeep.train.callback import Callback

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer

_POLL_SECONDS = 0.05
_GLANCE_SECONDS = 10  # A store that takes longer may be called slow, and holds up no start that can go on.


class Status(IntEnum):
    """Of a rank's job. The ranks act on the largest."""

    IDLE, BUSY, HAS_NEWS = range(3)


class _Found(NamedTuple):
    """What the mirror held when this job first reached it."""

    steps: list[int]
    run_id: bytes | None
    stale: list[int]  # The run folder has other content for these.


class Mirroring(Callback):
    """Each rank has at most one job in a thread. Between steps, once all jobs have ended, the next begin."""

    def __init__(self, trainer: "Trainer", url: str) -> None:
        self.trainer, self.world, self.mirror = trainer, trainer.world, Mirror(Url(url))
        self.store, self._id_file = trainer.store, Path(trainer.config.run.dir, RUN_ID)
        self.held: set[int] = set()  # the steps whose checkpoints are whole there
        self._later: set[int] = (
            set()
        )  # whole there too, but beyond this run's; they stay until it passes them
        self._waiting: set[int] = set()
        self._start = -1  # the last step that the run has in common with what the mirror held
        self._uploading: int | None = None
        self._must_prune = self._may_begin = self._is_idle = self._has_saved = False
        self._job_began, self._warned = time.monotonic(), -math.inf
        self._refusal: str | None = None
        self._work: Iterator[None] | None = None
        self._job = Retrying(self._look) if self.world.leads else None

    def checkpoints(self) -> list[Url]:
        """On rank 0, at the start: those to go on from, if the run folder has none."""
        assert self._job is not None
        has_own, patience = bool(self.store.steps()), self.trainer.config.checkpoint.mirror_seconds
        deadline = time.monotonic() + (min(patience, _GLANCE_SECONDS) if has_own else patience)
        while self._job.busy and time.monotonic() < deadline and not (has_own and self._job.error):
            self.trainer.session.progressed()
            time.sleep(_POLL_SECONDS)
        if (found := self._job.result) is None:
            return []
        if has_own and found.steps and self._is_anothers(found.run_id):
            raise UserError(self._another_run())
        if has_own or not found.steps:
            return []
        if found.run_id is None:
            raise UserError(
                f"checkpoint.mirror={self.mirror.url} holds checkpoints, but is no mirror. "
                "To start from it, give it as train.branch_from"
            )
        self._refuse_another_origin(found.steps[0])
        return list(map(self.mirror.path, found.steps))

    def up_to(self, last: int) -> list[Url]:
        return [self.mirror.path(step) for step in sorted(self.held, reverse=True) if step <= last]

    @property
    def status(self) -> Status:
        if self._job is None or not self._job.busy:
            return Status.IDLE
        return Status.HAS_NEWS if self._job.has_news else Status.BUSY

    def advance(self, status: int, saving: bool) -> None:
        """Collective. No upload begins during a save, whose pruning would not spare it."""
        if status == Status.HAS_NEWS:
            self.trainer.console.warn(f"checkpoint.mirror fails, and is tried again: {self._trouble()}")
        elif status == Status.IDLE and self._work is not None:
            self._may_begin, self._job_began = not saving, time.monotonic()
            next(self._work, None)

    def close(self) -> None:
        if self._job is not None:
            self._job.abandon()

    # The hooks.

    def on_start(self, trainer: "Trainer") -> None:
        if self._work is None:
            self._waiting |= {step for step in self.world.on_leader(self._enter) if step <= trainer.step}
            self._start, self._work = (
                trainer.step if trainer.restored.kind == "resume" else -1,
                self._all_work(),
            )
            self._advance_now()

    def on_save(self, trainer: "Trainer", checkpoint: Path) -> None:
        assert trainer.saved_step is not None
        self._waiting.add(trainer.saved_step)
        self._has_saved = True
        if self._uploading is not None and trainer.step < trainer.steps and not trainer.stop_reason:
            self._warn_if_slow(
                f"step {self._uploading} is still on its way, and step {trainer.saved_step} waits"
            )
        self._advance_now()

    def on_rollback(self, trainer: "Trainer") -> None:
        last = -1 if trainer.restored.kind == "seed" else trainer.step
        self.held, self._waiting = ({s for s in steps if s <= last} for steps in (self.held, self._waiting))
        self._must_prune, self._start = True, min(self._start, last)
        if self._uploading is not None and self._uploading > last:
            self._uploading = None
            self.close()

    def on_end(self, trainer: "Trainer") -> None:
        config, began, self._is_idle = trainer.config, time.monotonic(), False
        while not (self._is_idle or self._refusal):
            now, since = time.monotonic(), self._job.failing_since if self._job else None
            failed = since is not None and now - max(since, began) > config.checkpoint.mirror_seconds
            status, given_up = self.world.max([self.status, failed or now - began > config.run.stall_seconds])
            if given_up:
                break
            self.advance(status, saving=False)
            if now - began > _GLANCE_SECONDS:
                self._warn_if_slow(f"the run's end waits for it, for up to {config.run.stall_seconds:,.0f} s")
            trainer.session.progressed()
            time.sleep(_POLL_SECONDS)
        trouble = self._refusal or self._trouble()
        self.world.on_leader(lambda: self._close_run(trouble))

    def kept_checkpoints(self) -> Collection[int]:
        return () if self._uploading is None else (self._uploading,)

    # The work. It yields whenever it has to wait, and all ranks go through it alike.

    def _all_work(self) -> Iterator[None]:
        found, start = self.world.on_leader(lambda: self._job and self._job.result), self._start
        assert found
        if self.world.on_leader(lambda: found.steps and self._is_anothers(found.run_id)):
            self._give_way()
            return
        self.held = {step for step in found.steps if step <= start and step not in found.stale}
        self._later = set(found.steps) - self.held
        if self._later and max(self._later) > start:
            self.trainer.console.warn(
                f"{self.mirror.path(max(self._later))} is ahead of run.dir, and is replaced as the run "
                "passes it; to go on from it instead, start with an empty run.dir"
            )
        yield from self._on_leader(lambda: self.mirror.upload_logs(self._id_file.parent))
        while not self._refusal:
            self._waiting -= self.held
            self._is_idle = not (self._must_prune or self._waiting)
            if self._must_prune:
                yield from self._prune()
            elif self._waiting and self._may_begin:
                yield from self._upload(max(self._waiting))
            else:
                yield

    def _upload(self, step: int) -> Iterator[None]:
        self._waiting.remove(step)
        folder, mirror, world = self.store.path(step), self.mirror, self.world
        if not world.on_leader(folder.exists):  # It was pruned while the store was slow.
            return
        self._uploading, began = step, time.monotonic()

        def upload_own() -> None:
            for file in folder.glob("rank-*.safetensors"):
                if int(file.stem.removeprefix("rank-")) % world.size == world.rank:
                    (mirror.path(step) / file.name).upload(file)

        def commit() -> bool:
            if not folder.exists():
                return False
            manifest = (folder / MANIFEST).read_bytes()
            mirror.upload_logs(self._id_file.parent)
            mirror.commit(folder, step, manifest)
            return True

        def make_room() -> bool:
            """Whether another job has taken the mirror over meanwhile."""
            if not (taken := (run_id := mirror.run_id()) is not None and self._is_anothers(run_id)):
                mirror.withdraw(step)
            return taken

        if (yield from self._on_leader(make_room)):
            self._give_way()
            return
        if self._uploading is not None:
            self._job = Retrying(upload_own)
            yield
        is_whole = self._uploading is not None and (yield from self._on_leader(commit))
        if is_whole and self._uploading is not None:
            self.held.add(step)
            seconds = time.monotonic() - began
            self.trainer.console.say(f"uploaded {mirror.path(step)} in {seconds:.1f} s")
            if world.leads:
                self.trainer.folder.event("upload", step, checkpoint=str(mirror.path(step)), seconds=seconds)
        self._uploading, self._must_prune = None, True

    def _prune(self) -> Iterator[None]:
        self._must_prune, newest_first = False, sorted(self.held, reverse=True)
        if not self.held:
            return
        # For a spared checkpoint that is not there yet, the one before it stands in.
        spared = self.world.on_leader(self.trainer.hooks.kept_checkpoints)
        standing_in = (next((step for step in newest_first if step <= each), None) for each in spared)
        self.held &= {*newest_first[: self.trainer.config.checkpoint.keep], *standing_in}
        self._later = {step for step in self._later if step > newest_first[0]}
        wanted = self.held | self._later
        yield from self._on_leader(lambda: self.mirror.prune(wanted))

    def _on_leader(self, work: Callable[[], Any]) -> Generator[None, None, Any]:
        job = self._job = Retrying(work) if self.world.leads else None
        yield
        return self.world.on_leader(lambda: job and job.result)

    def _warn_if_slow(self, consequence: str) -> None:
        now = time.monotonic()
        if now - self._job_began > _GLANCE_SECONDS and now - self._warned > SECONDS_BETWEEN_WARNINGS:
            self._warned = now
            self.trainer.console.warn(f"checkpoint.mirror is slow: {consequence}")

    def _give_way(self) -> None:
        self._refusal, self._uploading = self._another_run(), None
        self.trainer.stop("checkpoint.mirror")

    def _advance_now(self) -> None:
        self.advance(self.world.max([self.status])[0], saving=False)

    def _trouble(self) -> str:
        error = self._job and self._job.error
        if self._job is not None:
            self._job.has_news = False
        return next(filter(None, self.world.all_gather(str(error or ""))), "the store has not answered")

    # On rank 0 alone.

    def _look(self) -> _Found:
        steps, own, stale = self.mirror.steps(), self.store.steps()[:1], []
        for step in set(steps) & set(own):  # A kill may have come between a rollback and its removals.
            with suppress(DamagedCheckpoint):
                there, here = read_manifest(self.mirror.path(step)), read_manifest(self.store.path(step))
                if there.progress == here.progress and (
                    there.files == here.files or there.layout != here.layout
                ):
                    continue
            stale.append(step)
        return _Found(steps, self.mirror.run_id(), stale)

    def _enter(self) -> list[int]:
        """Gives the run folder its id, and its logs if it goes on from the mirror. Returns its steps."""
        assert self._job is not None
        found, new_id = self._job.result, f"{uuid.uuid4().hex}\n".encode()
        with named_failure("write", self._id_file):
            if self.trainer.restored.kind == "resume" and isinstance(self.trainer.restored.checkpoint, Url):
                if self._is_anothers(found.run_id):
                    self.mirror.download_logs(self._id_file.parent)
                self._id_file.write_bytes(found.run_id + new_id)
            elif not self._id_file.exists():
                self._id_file.write_bytes(new_id)
        if found is None and self.trainer.restored.kind != "resume":
            self.trainer.console.warn(
                f"{self.mirror.url} has not answered, so the run starts anew. If it turns out to hold "
                "checkpoints, they are left alone and this job stops"
            )
        return self.store.steps()

    def _is_anothers(self, run_id: bytes | None) -> bool:
        """A folder that goes on from the mirror lengthens the id, which shuts out the folder before it."""
        return not (run_id and self._id_file.exists() and self._id_file.read_bytes().startswith(run_id))

    def _refuse_another_origin(self, step: int) -> None:
        """A new run that was given another's config must not become that run."""
        with suppress(DamagedCheckpoint):
            theirs = read_manifest(self.mirror.path(step)).config["train"]
            for key in ("init_from", "branch_from"):
                if (own := getattr(self.trainer.config.train, key)) and own != theirs.get(key):
                    raise UserError(
                        f"train.{key} starts a new run, but checkpoint.mirror={self.mirror.url} holds the "
                        "checkpoints of another; name another mirror"
                    )

    def _another_run(self) -> str:
        return (
            f"checkpoint.mirror={self.mirror.url} holds the checkpoints of another run than the one in "
            f"{self._id_file.parent}. Name another mirror, or go on from this one with an empty run.dir"
        )

    def _close_run(self, trouble: str) -> None:
        trainer = self.trainer
        if trainer.step not in self.held:
            raise RunError(
                f"{self.store.path(trainer.step)} is saved, but not uploaded: {trouble}"
                + ("" if self._refusal else ". The same command tries again")
            )
        if not self._is_idle:
            trainer.console.warn(f"the last checkpoint is uploaded, but not all the rest is done: {trouble}")
        self._uploading = None
        if self._has_saved:
            self.store.prune(trainer.config.checkpoint.keep, trainer.hooks.kept_checkpoints())
