"""Decides when a job saves checkpoints, which ones it keeps, and which go to the mirror."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from megadeep.checkpoint.files import named_failure
from megadeep.checkpoint.identity import new_id
from megadeep.checkpoint.saver import Saved, Saver
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.uploader import Wanted
from megadeep.config.loading import with_values
from megadeep.config.programme import phases_begun
from megadeep.errors import ReportedError, RunError
from megadeep.runtime.session import Session
from megadeep.train.batches import merged
from megadeep.train.hooks import Hooks
from megadeep.train.mirroring import Mirroring
from megadeep.train.resume import ResumePlan, Source, Undone, own_checkpoints
from megadeep.train.run_folder import RunFolder
from megadeep.train.view import Rollback, State


class CheckpointManager:
    """Saves, prunes and mirrors the checkpoints of one job.

    All ranks must call its methods together, except `is_due`, `offer` and those marked as rank 0's.
    """

    def __init__(self, plan: ResumePlan, folder: RunFolder, hooks: Hooks, session: Session) -> None:
        self._folder, self._hooks, self._session, self._world = folder, hooks, session, session.world
        self._store = Store(folder.path, plan.identity.ids)
        self.mirroring: Mirroring | None = None
        if (url := plan.config.checkpoint.mirror) is not None:
            self.mirroring = Mirroring(url, plan, self._store, folder, session)
            session.resources.callback(self.mirroring.close)
        self._saver: Saver | None = None  # of the present phase
        self._milestones: set[int] = set()
        self._wanted = Wanted(-1, 1, frozenset())  # as of the latest load or save
        self._saved_step: int | None = None
        self._in_flight: Path | None = None
        self._saved_at = 0.0  # seconds after the start

    def adopt(self, state: State) -> None:
        """Cleans up the run folder after a load, and saves the loaded state if it came from elsewhere."""
        phase, step = state.phase, state.progress.step
        plan, source = phase.plan, phase.plan.source
        if phase.is_new:
            shards, definition = phase.engine.optimizer_shards, phase.data.tokenizer.definition
            self._saver = Saver(
                self._store, phase.config.checkpoint, shards, definition, self._world, self._on_saved
            )
            phase.resources.callback(self._close_saver)
        is_here = source.kind == "resume" and isinstance(source.checkpoint, Path)
        self._saved_step = step if is_here else None
        self._milestones = self._world.on_leader(lambda: self._milestones_at(state))
        self._wanted = self._wanted_at(state, self._hooks.for_a_save()[1])
        self._world.on_leader(lambda: self._tidy(state))
        if source.saved is not None and not is_here:  # Another run may prune it, and a mirror may go down.
            self.save(state, stream=True, known_as=source.saved.checkpoint_id * (source.kind == "resume"))
        if self.mirroring is not None and plan.undone is None:
            self._world.on_leader(self.mirroring.await_claim)

    def is_due(self, state: State, seconds: float) -> bool:
        """Whether the `checkpoint` section asks for a save after this step."""
        config, step = state.phase.config.checkpoint, state.progress.step
        is_late = config.every_minutes is not None and seconds - self._saved_at >= 60 * config.every_minutes
        is_due = is_late or any(every and step % every == 0 for every in (config.every, config.keep_every))
        self._saved_at = seconds if is_due else self._saved_at
        return is_due

    def prepare(self, state: State) -> None:
        """Allocates host memory for background saves, if the run will make any.

        It is called after the first step, when training has allocated its own memory.
        """
        config, last = state.phase.config.checkpoint, state.phase.plan.phases[-1].stop
        if config.every_minutes or any(every and every < last for every in (config.every, config.keep_every)):
            self._present_saver.prepare()

    def save(self, state: State, stream: bool = False, known_as: str = "") -> None:
        """Saves the current step, unless it is saved already. With `stream`, it waits for the disk."""
        step, phase = state.progress.step, state.phase
        self._rescue_if_gone(state)
        self.wait()
        if self._saved_step == step:
            return
        phase.engine.audit(self._world)
        self._hooks.notify("before_save")
        self._folder.sync()  # A checkpoint that is ahead of the logs would leave a gap in them.
        every = phase.config.checkpoint.keep_every
        if (every and step % every == 0) or (step == phase.steps.stop and step):
            self._milestones.add(step)
        self._write(state, stream, known_as)
        self._saved_step, self._in_flight = step, self._store.path(step)
        if stream:
            self.wait()

    def wait(self) -> None:
        """Waits for any background save to finish, and raises its error if it failed."""
        self._present_saver.wait()
        checkpoint, self._in_flight = self._in_flight, None
        if checkpoint is not None:
            self._hooks.notify("on_save", checkpoint)

    def offer(self) -> list[int]:
        """Returns this rank's save and upload status, for the max-reduction that follows each step."""
        saver, uploads = self._present_saver, self.mirroring.ranks.offer() if self.mirroring else []
        return [saver.busy, saver.failed, self._folder.gone, *uploads]

    def accept(self, state: State, counts: Sequence[int]) -> None:
        """Acts on the maximum, over all ranks, of each value that `offer` returned."""
        is_writing, has_failed, is_gone, *uploads = counts
        if is_gone or has_failed:
            self._rescue_if_gone(state)
        if self.mirroring is not None:
            self.mirroring.ranks.accept(*uploads)
        if has_failed or not is_writing:
            self.wait()

    def restore(self, state: State, rollback: Rollback | None = None) -> ResumePlan:
        """Returns the plan for the next load: of the checkpoint just saved, or of a rollback's target."""
        self.wait()
        plan, last = state.phase.plan, rollback.to_step if rollback else state.progress.step
        try:
            source = self._world.on_leader(lambda: self._newest_up_to(plan, last))
        except RunError:
            self.save(state, stream=True)  # No earlier checkpoint is left, so keep this step.
            raise
        undone = rollback and Undone(state.progress, merged([*state.skipped, _bounds(rollback.skip)]))
        return replace(plan, source=source, undone=undone, notes=())

    def finish(self, state: State, briefly: bool = False) -> ReportedError | None:
        """Waits for uploads to the mirror. Returns an error if the last checkpoint has not reached it."""
        if self.mirroring is None or self._saved_step is None:
            return None
        outcome = self.mirroring.finish(self._saved_step, state.stop, briefly)
        if state.progress.step > state.phase.steps.start:
            self._world.on_leader(self._prune)  # A checkpoint is not pruned while it uploads.
        return outcome

    @property
    def _present_saver(self) -> Saver:
        assert self._saver is not None
        return self._saver

    def _close_saver(self) -> None:
        self._present_saver.close()
        self._saver = None

    def _write(self, state: State, stream: bool, known_as: str = "") -> None:
        plan, (states, kept) = state.phase.plan, self._hooks.for_a_save()
        self._wanted = self._wanted_at(state, kept)
        content: dict[str, Any] = state.progress.model_dump() | state.phase.record.model_dump(mode="json")
        content |= {
            "run_id": plan.identity.id,
            "checkpoint_id": known_as or new_id(),
            "history": plan.history.model_dump(mode="json"),
            "milestones": sorted(self._milestones),
            "skipped": [list(each) for each in state.skipped],
            "callbacks": states,
        }
        state.phase.engine.overlap.await_weights()
        self._present_saver.save(content, stream)

    def _wanted_at(self, state: State, kept: set[int] | None) -> Wanted:
        config, step = state.phase.config, state.progress.step
        # `kept` is None if a callback failed to say which checkpoints it needs. Then none is pruned.
        keep = config.checkpoint.keep if kept is not None else step + 1
        origin = (each for each in self._milestones if str(self._store.path(each)) == config.train.init_from)
        return Wanted(step, keep, frozenset(self._milestones | (kept or set())), next(origin, None))

    def _rescue_if_gone(self, state: State) -> None:
        if self._world.leads:
            self._folder.backlog.add(self._folder.look)
            self._folder.backlog.wait()
        if self._world.max([self._folder.gone])[0]:
            self._rescue(state)

    def _rescue(self, state: State) -> NoReturn:
        """Saves the current step to a new folder and ends the run, because the run folder has vanished."""
        lost, plan = self._folder.path, state.phase.plan
        with suppress(RunError):
            self._present_saver.wait()
        if self.mirroring is not None:
            self.mirroring.close()

        def make_folder() -> Path:
            path = lost.with_name(f"{lost.name}.rescued-{time.strftime('%Y%m%d-%H%M%S')}")
            with named_failure(f"save, now that run.dir={lost} is gone, to", path):
                path.mkdir(parents=True)
            with closing(RunFolder(path)) as rescued:
                rescued.write_identity(plan.identity.moved_to(path))
                rescued.write_config(with_values(plan.config, {"run.dir": str(path)}))
                rescued.event("rescue", state.progress.step, run=str(lost))
            return path

        self._present_saver.store = Store(folder := self._world.on_leader(make_folder))
        self._present_saver.on_saved = lambda saved: None
        self._write(state, stream=True)
        error = RunError(
            f"run.dir={lost} was moved, deleted or emptied during the run. Step {state.progress.step} "
            f"is saved in {folder}; to resume, give `megadeep train` the config.yaml in that folder"
        )
        error.known_to_all_ranks = True
        raise error

    # The methods below run only on rank 0.

    def _milestones_at(self, state: State) -> set[int]:
        """Returns the steps that pruning must keep.

        They are the multiples of `keep_every`, the ends of phases, and what `import`, `grow` or `average`
        wrote.
        """
        plan, progress, saved = state.phase.plan, state.progress, state.phase.plan.source.saved
        if saved is None or plan.source.kind != "resume":
            return set()
        periods = state.phase.config.checkpoint.keep_every, saved.config["checkpoint"]["keep_every"]
        found = {step for step in self._store.steps() for every in periods if every and step % every == 0}
        # The user may have added a phase that begins right after this checkpoint.
        if state.phase.steps.number > phases_begun(
            plan.config, progress.step - 1, saved.tokens_before_last_step
        ):
            found.add(progress.step)
        return {step for step in (*saved.milestones, *found) if step <= progress.step}

    def _tidy(self, state: State) -> None:
        """Removes partial saves and undone or old checkpoints, and renames damaged ones.

        It removes before it writes, so that a lower `keep` lets a run resume on a full disk.
        """
        store, plan, console, step = self._store, state.phase.plan, self._session.console, state.progress.step
        store.remove_leftovers()
        own = (
            path for path, _ in plan.source.damaged if isinstance(path, Path) and plan.source.kind == "resume"
        )
        damaged = list(map(store.set_aside, own))
        for later in store.steps() if plan.undone else ():
            if later > step or plan.source.kind == "new":
                store.undo(later)
                console.say(f"removed {store.path(later)}, which the rollback has undone")
        if plan.phases[0].steps and (plan.phases[0].config.train.stop_after or step + 1) > step:
            self._prune()
        for path in damaged:
            console.warn(f"the damaged checkpoint is kept as {path}")
            self._folder.event("damaged", step, checkpoint=str(path))
        if self.mirroring is not None:
            wanted = self._wanted if plan.source.kind != "new" else replace(self._wanted, step=-1)
            self.mirroring.want(wanted, after_rollback=plan.undone is not None)

    def _newest_up_to(self, plan: ResumePlan, last: int | None) -> Source:
        if last is None:
            origin = plan.config.train.init_from or plan.config.train.branch_from
            if origin:
                raise RunError(f"the run cannot roll back to the seed's weights, as it started from {origin}")
            return Source()
        uploader = self.mirroring.uploader if self.mirroring else None
        found = ((step, self._store.inventory(step)) for step in self._store.steps() if step <= last)
        here = [step for step, each in found if each is None or plan.identity.descends_from(each.run_id)]
        there = [step for step in (uploader.whole if uploader else ()) if step <= last]
        if not here and not there:
            raise RunError(f"there is nothing to roll back to: no checkpoint up to step {last} is left")
        return Source("resume", own_checkpoints(plan.config, here, there)).first_readable()

    def _prune(self) -> None:
        self._store.prune(self._wanted.keep, self._wanted.spared)

    def _on_saved(self, saved: Saved) -> None:
        """Logs a finished save, prunes and starts the upload. It runs in the saver's thread."""
        details = {"mode": saved.mode, "pause_seconds": saved.pause_seconds, "seconds": saved.seconds}
        self._folder.event("save", saved.step, checkpoint=str(saved.path), **details)
        how = f"; training paused {saved.pause_seconds:.2f} s" if saved.mode == "background" else ", streamed"
        self._session.console.say(f"saved {saved.path} in {saved.seconds:.1f} s{how}")
        self._prune()
        if self.mirroring is not None:
            self.mirroring.want(self._wanted)


def _bounds(samples: range) -> tuple[int, int]:
    return samples.start, samples.stop
