"""Keeps a mirror up to date from a thread, so that no step waits for the store."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megadeep.checkpoint.files import BLOCK_BYTES, write_durably
from megadeep.checkpoint.identity import new_id
from megadeep.checkpoint.manifest import MANIFEST, Inventory
from megadeep.checkpoint.mirror import Listing, Mirror, MirrorRecord
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import StoreError
from megadeep.errors import ReportedError, UserError
from megadeep.world import World

_FIRST_PAUSE, _LONGEST_PAUSE, _SECONDS_BETWEEN_WARNINGS, _SLOW_SECONDS = 1, 15, 300, 10


def in_a_thread(work: Callable[[], object]) -> Future:
    """Runs `work` in a daemon thread, so that a store which hangs cannot keep the process from exiting."""
    future: Future = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="megadeep-mirror", daemon=True).start()
    return future


class SharedUpload:
    """Divides the upload of a checkpoint among the ranks.

    Rank 0 numbers its requests. They reach the other ranks, and the answers come back, in the max-reduction
    that follows each step: see `offer` and `accept`.
    """

    def __init__(self, mirror: Mirror, store: Store, world: World) -> None:
        self.mirror, self.store, self.world = mirror, store, world
        self._call = (0, 0)  # its number, and the step to upload
        self._share: Future | None = None  # of that call, on the other ranks
        self._answered, self._change = 0, threading.Condition()  # the last call that all ranks are done with

    def upload(self, step: int) -> None:
        """Asks all ranks to upload their files of `step`, and waits for them.

        Rank 0's uploader thread calls it, and afterwards uploads any file that a rank has failed to.
        """
        self._call = (number := self._call[0] + 1, step)
        self._upload_share(step)
        with self._change:
            self._change.wait_for(lambda: self.world.size == 1 or self._answered >= number)

    def offer(self) -> list[int]:
        """Returns this rank's three values for the max-reduction, whose result goes to `accept`."""
        if self.world.leads:
            return [*self._call, -self._call[0]]
        is_busy = self._share is not None and not self._share.done()
        return [0, 0, is_busy - self._call[0]]

    def accept(self, number: int, step: int, least_answered: int) -> None:
        if self.world.leads:
            self._answer(-least_answered)
        elif number > self._call[0]:
            self._call, self._share = (number, step), in_a_thread(lambda: self._upload_share(step))

    def close(self) -> None:
        self._answer(2**62)

    def _answer(self, number: int) -> None:
        with self._change:
            self._answered = max(self._answered, number)
            self._change.notify_all()

    def _upload_share(self, step: int) -> None:
        with suppress(OSError, ReportedError):
            files = sorted(self.store.path(step).glob("rank-*.safetensors"))[
                self.world.rank :: self.world.size
            ]
            self.mirror.upload(
                self.store.path(step), step, {file.name: file.stat().st_size for file in files}
            )


@dataclass(frozen=True)
class Wanted:
    """What a mirror should hold: the newest `keep` checkpoints up to `step`, and the `spared` steps."""

    step: int
    keep: int
    spared: frozenset[int]
    origin: int | None = None
    """The step that the run's own `train.init_from` names. It is downloaded if the run folder lacks it."""

    def among(self, steps: list[int]) -> list[int]:
        """Returns those of `steps` that should be kept. Both lists are newest first."""
        reached = [step for step in steps if step <= self.step]
        return [step for place, step in enumerate(reached) if place < self.keep or step in self.spared]


class Uploader:
    """Runs a thread on rank 0 that uploads and prunes until the mirror holds what `want` asked for.

    `claim` reads the mirror, refuses one that is not this run's, and returns the record to write there.
    """

    def __init__(
        self,
        ranks: SharedUpload,
        claim: Callable[[], MirrorRecord],
        warn: Callable[[str], None],
        on_uploaded: Callable[[int, float], None],
    ) -> None:
        self.mirror, self.store, self.ranks = ranks.mirror, ranks.store, ranks
        self._claim, self._warn, self._on_uploaded = claim, warn, on_uploaded
        self.whole: list[int] = []
        """The steps that were complete in the mirror when it was last listed, newest first."""
        self.passed_over: dict[int, str] = {}
        """The steps that cannot be uploaded, each with the reason."""
        self.trouble: str | None = None
        self.failing_since: float | None = None
        self.refusal: UserError | None = None
        """The error that ended all uploads, because another run or job owns the mirror."""
        self._record: MirrorRecord | None = None
        self._wanted: Wanted | None = None
        self._mended: Wanted | None = None  # the latest `_wanted` that the mirror has matched
        self._undone_after: list[int] = []
        self._passed_over: set[str] = set()  # their checkpoint ids
        self._busy_since, self._warned = time.monotonic(), -math.inf
        self._closed, self._change = False, threading.Condition()
        self._thread = in_a_thread(self._run)

    @property
    def is_idle(self) -> bool:
        return self._mended is self._wanted or self.refusal is not None

    @property
    def has_claimed(self) -> bool:
        return self._record is not None

    def has_uploaded(self, step: int) -> bool:
        """Whether the mirror has a complete copy of `step`, and the run folder has no different one."""
        there = self._record.checkpoints.get(step) if self._record and step in self.whole else None
        here = self.store.inventory(step)
        is_ours = (
            here is not None and self._record is not None and self._record.identity.descends_from(here.run_id)
        )
        return there is not None and (
            here is None or not is_ours or here.checkpoint_id == there.checkpoint_id
        )

    def want(self, wanted: Wanted, after_rollback: bool = False) -> None:
        if self.is_idle:
            self._busy_since = time.monotonic()
        with self._change:
            self._undone_after += [wanted.step] * after_rollback
            self._wanted = wanted
            self._change.notify_all()

    def warn_if_slow(self, consequence: str) -> None:
        if not self.is_idle and not self.trouble and time.monotonic() - self._busy_since > _SLOW_SECONDS:
            self._warn_now_and_then(f"checkpoint.mirror is slow: {consequence}")

    def close(self) -> None:
        """Stops the thread. A request that was already sent to the store may still take effect."""
        with self._change:
            self._closed = True
            self._change.notify_all()
        if self.is_idle:
            self._thread.result()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._change:
                self._change.wait_for(lambda: self._closed or not self.is_idle)
                if self._closed or (wanted := self._wanted) is None:
                    return
            try:
                if self._mend_something(wanted):
                    self._busy_since = time.monotonic()
                else:
                    self._mended = wanted
                self.trouble, self.failing_since, pause = None, None, _FIRST_PAUSE
            except UserError as error:
                self.refusal = error
                return
            except Exception as error:
                self.trouble, self.failing_since = str(error), self.failing_since or time.monotonic()
                self._warn_now_and_then(f"checkpoint.mirror has failed, and will be retried: {error}")
                with self._change:
                    self._change.wait_for(lambda: self._closed or self._wanted is not wanted, pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _mend_something(self, wanted: Wanted) -> bool:
        """Uploads the newest missing checkpoint and returns True. If none is missing, prunes instead."""
        record = self._checked_record()
        if undone_after := self._undone_after[:]:
            undone = {step for step in record.checkpoints if step > min(undone_after)}
            record = self._write(record, undone=record.undone | undone)
            del self._undone_after[: len(undone_after)]
        listing = self.mirror.listing()
        self.whole = record.whole(listing)
        here = {
            step: found
            for step in wanted.among(self.store.steps())
            if (found := self.store.inventory(step)) and record.identity.descends_from(found.run_id)
        }
        failure: StoreError | None = None
        for step, local in here.items():
            if not self.has_uploaded(step) and local.checkpoint_id not in self._passed_over:
                try:
                    self._upload(step, local, listing)
                    return True
                except StoreError as error:  # Other steps may work, if only this one's old copy is stuck.
                    if step not in record.checkpoints:
                        raise
                    failure = failure or error
        origin = wanted.origin
        if (
            origin is not None
            and origin < wanted.step
            and origin in self.whole
            and not self.store.path(origin).exists()
        ):
            self._download(origin, record.checkpoints[origin])
        self._prune(wanted)
        if failure:
            raise failure
        return False

    def _checked_record(self) -> MirrorRecord:
        if self._record is None:
            return self._write(self._claim())
        if (job := self.mirror.job()) is None:
            self._warn(f"{self.mirror.url} has been emptied; uploading the run's checkpoints again")
            return self._write(self._record)
        if job != self._record.job:
            raise UserError(
                f"another job has taken over checkpoint.mirror={self.mirror.url}. To continue this job as "
                "well, give it another mirror"
            )
        return self._record

    def _write(self, record: MirrorRecord, **changes: object) -> MirrorRecord:
        """Writes `mirror.json`. Before a change, it checks that no other job has taken the mirror over."""
        if self._closed:
            raise StoreError("the job has ended")
        if changes:
            self._checked_record()
        self.mirror.write_record(record := record.model_copy(update=changes))
        self._record = record
        return record

    def _upload(self, step: int, local: Inventory, listing: Listing) -> None:
        assert self._record is not None
        folder, began = self.store.path(step), time.monotonic()
        with self.store.holding(step):
            earlier = self._record.checkpoints.get(step)
            foreign = (listing.get(step, {}).keys() & local.files.keys()) - set(
                earlier.files if earlier else ()
            )
            if foreign:
                return self._pass_over(
                    step, local, f"this run did not write {self.mirror.path(step) / min(foreign)}"
                )
            if (damaged := _first_damaged(folder, local)) is not None:
                return self._pass_over(step, local, f"{damaged} is missing or has the wrong size")
            if earlier is not None and (earlier != local or step in self._record.undone):
                self._remove(step)
            self._write(self._record, checkpoints=self._record.checkpoints | {step: local})
            self.ranks.upload(step)
            if self.store.inventory(step) == local:  # A rollback may have removed it meanwhile.
                self.mirror.upload(
                    folder, step, {n: size for n, size in local.files.items() if n != MANIFEST}
                )
                manifest = (folder / MANIFEST).read_bytes()
                self._checked_record()
                self.mirror.upload_logs(self.store.folder.parent)
                if not self._closed:
                    (self.mirror.path(step) / MANIFEST).write_bytes(manifest)
                    self.whole = sorted({*self.whole, step}, reverse=True)
                    self._on_uploaded(step, time.monotonic() - began)
        return None

    def _download(self, step: int, listed: Inventory) -> None:
        self.store.folder.mkdir(exist_ok=True)
        (scratch := self.store.scratch(step, new_id()[:8])).mkdir()
        try:
            for name in listed.files:
                with (self.mirror.path(step) / name).open("rb") as file:
                    write_durably(scratch / name, iter(partial(file.read, BLOCK_BYTES), b""))
            self.store.commit(scratch, step)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _prune(self, wanted: Wanted) -> None:
        """Removes the copies that are no longer wanted. Those ahead of the run stay until it passes them."""
        assert self._record is not None
        steps = [step for step in self.whole if self.has_uploaded(step)]
        kept = set(wanted.among(steps)) | {step for step in self.whole if step > wanted.step}
        # If the mirror lacks a spared checkpoint, keep the one before it instead.
        kept |= {next((step for step in steps if step <= each), -1) for each in wanted.spared}
        if not any(step <= wanted.step for step in steps):  # Only a newer copy takes an older one's place.
            kept |= set(self.whole)
        for step in sorted(self._record.checkpoints.keys() - kept):
            self._remove(step)

    def _remove(self, step: int) -> None:
        record = self._checked_record()
        if self._closed:
            raise StoreError("the job has ended")
        self.mirror.remove(step, record.checkpoints[step].files)
        rest = {each: copy for each, copy in record.checkpoints.items() if each != step}
        self.whole = [each for each in self.whole if each != step]
        self._write(record, checkpoints=rest, undone=record.undone - {step})

    def _pass_over(self, step: int, local: Inventory, reason: str) -> None:
        self._passed_over.add(local.checkpoint_id)
        if self.store.inventory(step) == local:  # It was not just pruned.
            self.passed_over[step] = reason
            self._warn(f"step {step} is left out of checkpoint.mirror: {reason}")

    def _warn_now_and_then(self, text: str) -> None:
        if not self._closed and time.monotonic() - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            self._warn(text)


def _first_damaged(folder: Path, listed: Inventory) -> Path | None:
    for name, size in listed.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return folder / name
    return None
