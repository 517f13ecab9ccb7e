"""Runs a job's mirror: claims it, uploads during training, and waits for the last upload at the end."""

import time

from megadeep.checkpoint.identity import new_id
from megadeep.checkpoint.mirror import Mirror, MirrorRecord
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.uploader import SharedUpload, Uploader, Wanted
from megadeep.checkpoint.url import Url
from megadeep.errors import MirrorUnavailable, ReportedError, UserError
from megadeep.runtime.session import Session
from megadeep.runtime.stopping import StopRequest
from megadeep.train.ownership import owner_of_mirror
from megadeep.train.resume import ResumePlan
from megadeep.train.run_folder import RunFolder

_POLL_SECONDS = 0.01
_CLAIM_SECONDS = 10


class Mirroring:
    """Takes part in the uploads to `checkpoint.mirror`. Each rank has one; only rank 0 has an `uploader`."""

    def __init__(self, url: str, plan: ResumePlan, store: Store, folder: RunFolder, session: Session) -> None:
        self.mirror, self._plan, self._folder, self._session = Mirror(Url(url)), plan, folder, session
        self._store, self.ranks = store, SharedUpload(self.mirror, store, session.world)
        self._newest_here = max(store.steps(), default=None) if session.world.leads else None
        self.uploader: Uploader | None = None
        if session.world.leads:
            self.uploader = Uploader(self.ranks, self._claim, session.console.warn, self._log)
            self.uploader.whole = list(plan.mirrored or ())

    @property
    def refusal(self) -> UserError | None:
        return self.uploader.refusal if self.uploader else None

    def want(self, wanted: Wanted, after_rollback: bool = False) -> None:
        """Tells the uploader which checkpoints the mirror should hold. Any thread of rank 0 may call it."""
        assert self.uploader is not None
        self.uploader.warn_if_slow(f"step {wanted.step} is waiting for an earlier upload to finish")
        self.uploader.want(wanted, after_rollback)

    def await_claim(self) -> None:
        """Waits on rank 0 until this job has claimed the mirror.

        If two runs have both found the mirror free, this refuses one of them before it trains.
        """
        uploader, deadline = self.uploader, time.monotonic() + _CLAIM_SECONDS
        assert uploader is not None
        while self._plan.mirrored is not None and time.monotonic() < deadline:
            if uploader.refusal:
                raise uploader.refusal
            if uploader.has_claimed or uploader.trouble:
                return
            time.sleep(_POLL_SECONDS)

    def finish(self, step: int, stop: StopRequest, briefly: bool = False) -> ReportedError | None:
        """Waits for the uploads, and returns an error if `step` has not reached the mirror. Collective."""
        world, config, began = self._session.world, self._plan.config, time.monotonic()
        while True:
            waited, uploader = time.monotonic() - began, self.uploader
            # After a signal the job has minutes left. The next start uploads what this one leaves.
            is_hurried = briefly or stop.was_signalled
            is_over = waited > (config.checkpoint.mirror_seconds if is_hurried else config.run.stall_seconds)
            if uploader is not None:
                failing = time.monotonic() - max(uploader.failing_since or float("inf"), began)
                is_over |= uploader.is_idle or failing > config.checkpoint.mirror_seconds
                uploader.warn_if_slow("the job is waiting for its last upload before it exits")
            ends, *calls = world.max([is_over, *self.ranks.offer()])
            if ends:
                return world.on_leader(lambda: self._outcome(step))
            self.ranks.accept(*calls)
            self._session.progressed()
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if self.uploader is not None:
            self.uploader.close()
        self.ranks.close()

    def _claim(self) -> MirrorRecord:
        """Returns the `mirror.json` to write, after checking again that no other run owns the mirror.

        The check at the job's start was some time ago, and the store may not have answered it.
        """
        plan, listing, found = self._plan, self.mirror.listing(), self.mirror.record()
        record = MirrorRecord(
            identity=plan.identity,
            job=new_id(),
            run_dir=plan.config.provenance.run_dir,
            settings=plan.history.given,
        )
        if found is None:
            return record
        ahead = max(found.whole(listing), default=-1)
        if (
            owner_of_mirror(plan.config, plan.identity, self._newest_here, found, ahead).id
            != plan.identity.id
        ):
            raise UserError(f"another run has taken checkpoint.mirror={self.mirror.url}; name another mirror")
        if plan.mirrored is None and ahead > plan.progress.step:
            self._session.console.warn(
                f"{self.mirror.path(ahead)} is newer than the checkpoint that this job resumed from, and "
                "will be replaced when the job reaches that step. To resume from it instead, stop the job "
                "and start it again"
            )
        return record.model_copy(update={"checkpoints": found.checkpoints, "undone": found.undone})

    def _log(self, step: int, seconds: float) -> None:
        self._session.console.say(f"uploaded {self.mirror.path(step)} in {seconds:.1f} s")
        if not self._folder.gone:
            self._folder.event("upload", step, checkpoint=str(self.mirror.path(step)), seconds=seconds)

    def _outcome(self, step: int) -> ReportedError | None:
        uploader, saved = self.uploader, f"{self._store.path(step)} is saved, but not uploaded"
        assert uploader is not None
        trouble = uploader.trouble or "the store has not answered in time"
        if uploader.refusal:
            return UserError(f"{saved}: {uploader.refusal}")
        if not uploader.has_uploaded(step):
            if step in uploader.passed_over:
                return UserError(f"{saved}: {uploader.passed_over[step]}")
            return MirrorUnavailable(f"{saved}: {trouble}. Run the same command to try again")
        if not uploader.is_idle:
            self._session.console.warn(
                f"the last checkpoint is uploaded, but older ones remain to be uploaded or pruned: {trouble}"
            )
        return None
