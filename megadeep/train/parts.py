"""What a trainer builds and loads: at its start, at a rollback, and anew for each phase."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megadeep.checkpoint.manifest import Progress, RunRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import Location
from megadeep.config.programme import Stretch, programme
from megadeep.config.whole import Config
from megadeep.data import Data
from megadeep.data.user_dataset import Dataset
from megadeep.parallel.layout import Layout
from megadeep.runtime.agreement import check_same, settings
from megadeep.runtime.console import Console
from megadeep.runtime.session import Session
from megadeep.train.batches import Batches, Ranges
from megadeep.train.callback import Callback, CallbackList, States
from megadeep.train.callbacks.mirroring import Mirroring
from megadeep.train.inputs import check_mirror
from megadeep.train.phases import check_later_phases
from megadeep.train.resume import (
    Restored,
    ResumeSource,
    continued_record,
    find_resume_source,
    first_readable,
    restore,
    tokenizer_with_another_end,
)
from megadeep.train.setup import Opened, build_engine, open_callbacks, open_inputs
from megadeep.world import World

if TYPE_CHECKING:
    from megadeep.engine.engine import Engine


class Parts:
    """One rank's data, callbacks, engine and position. Its methods are collective."""

    config: Config
    callbacks: list[Callback]
    dataset: Dataset | None
    _first_states: States
    programme: Config  # as it was given; `config` is then that of the present phase
    phase: Stretch
    steps: int  # of the whole run
    mirror: Mirroring | None
    session: Session
    world: World
    console: Console
    layout: Layout
    data: Data
    record: RunRecord
    hooks: CallbackList
    engine: "Engine"
    store: Store
    batches: Batches
    restored: Restored  # by the start, or by the latest rollback
    saved_step: int | None  # of the newest checkpoint
    skipped: Ranges  # samples that training passes over
    progress: Progress
    _went_back: bool  # to a checkpoint of an earlier phase

    @property
    def step(self) -> int:
        """The steps done."""
        return self.progress.step

    @property
    def goes_on(self) -> bool:
        """Whether this start is only the job's move to another phase."""
        return self._handed_on is not None

    def checkpoints_up_to(self, last: int) -> Sequence[Location]:
        """The run folder's, newest first; or, if it has none, the mirror's."""
        own = [self.store.path(step) for step in self.store.steps() if step <= last]
        return own or (self.mirror.up_to(last) if self.mirror else [])

    def _check(self, session: Session, make_mirror: Callable[[str], Mirroring]) -> None:
        """Opens the callbacks and the data, and checks all that needs no model. It changes no file."""
        self.session, self.world, self.console = session, session.world, session.console
        self._handed_on: ResumeSource | None = None  # by the phase before
        self.programme, self.store = self.config, Store(Path(self.config.run.dir))
        session.resources.callback(setattr, self, "config", self.programme)
        check_same(settings(self.config), self.world, session.hosts)
        self.world.together(lambda: check_mirror(self.config), alike=True)
        url = self.config.checkpoint.mirror
        self.mirror = session.resources.enter_context(closing(make_mirror(url))) if url else None
        self._mirrored = self.world.on_leader(self.mirror.checkpoints) if self.mirror else []
        if not self.programme.phases:
            self._open(Stretch(0, self.config, 0, 0))
            return
        source, checkpoint = self._find_source()
        phases = self._phases_from(source, checkpoint)
        self._open(phases[0])
        saved = checkpoint.manifest if checkpoint and source.kind != "init_from" else None
        check_later_phases(phases, Opened(self.layout, self.data, self.record), saved, self.dataset, session)

    def build(self) -> None:
        """Builds this rank's stage and optimizer, and loads the state to train from. It changes no file."""
        world, (source, saved) = self.world, self._find_source()
        if (phase := self._phases_from(source, saved)[0]).number != self.phase.number:
            self._open(phase)
        if tokenizer := world.on_leader(lambda: tokenizer_with_another_end(saved, self.record)):
            self.layout, self.data, self.record = open_inputs(
                self.config, self.dataset, self.session, tokenizer
            )
        self.record = world.on_leader(lambda: continued_record(saved, source.kind, self.record, self.data))
        self.engine = build_engine(self.config, Opened(self.layout, self.data, self.record), self.session)
        self._load(source)

    def _find_source(self) -> tuple[ResumeSource, Checkpoint | None]:
        """Only rank 0 gets the checkpoint."""
        world, train = self.world, self.config.train
        source = self._handed_on or world.on_leader(
            lambda: find_resume_source(self.store, train, self._mirrored)
        )
        return source, world.together(lambda: first_readable(source) if world.leads else None)

    def _phases_from(self, source: ResumeSource, saved: Checkpoint | None) -> list[Stretch]:
        done = saved.manifest.progress if saved and source.kind != "init_from" else Progress()
        return self.world.on_leader(lambda: programme(self.programme, done.step, done.tokens_read))

    def _open(self, phase: Stretch) -> None:
        self.phase, self.config, session = phase, phase.config, self.session
        self.layout, self.data, self.record = open_inputs(self.config, self.dataset, session)
        self.hooks = open_callbacks(self.config, self.callbacks, self._first_states, session, self.mirror)

    def _release(self) -> None:
        """Gives back a phase's memory, threads and trackers, before the next one takes its own."""
        self.engine.overlap.await_weights()
        if self.session.device.type == "cuda":
            torch.cuda.synchronize()
        self.world.barrier()
        self.session.resources.close()
        kind, path = self.restored.kind, self.restored.checkpoint
        if not self._went_back:
            kind, path = "resume", self.store.path(self.step)
        self._handed_on = ResumeSource(kind, [path] if path else [])
        del self.engine, self.batches, self.restored
        gc.collect()
        if self.session.device.type == "cuda":
            torch.cuda.empty_cache()

    def _load(self, source: ResumeSource) -> None:
        config, engine = self.config, self.engine
        if source.kind == "seed":
            engine.initialise(config.run.seed)
            self.restored = Restored(self.data)
        else:
            held = engine.optimizer_shards, engine.stage
            self.restored = restore(source, self.record, self.data, *held, self.world, self.console.warn)
            engine.adopt_optimizer_shards(self.restored.progress.updates)
        data, self.progress = self.restored.data, self.restored.progress
        is_own = source.kind == "resume" and isinstance(self.restored.checkpoint, Path)
        self.saved_step, self.skipped = self.step if is_own else None, self.restored.skipped
        self.batches = Batches(data, config.train, config.run.seed, engine.data_rank, self.layout.data)
        self.record = self.record.model_copy(update={"data": data.identity})
        self.hooks.load(self.restored.saved)
        phases = programme(self.programme, self.step, self.progress.tokens_read)
        # After a rollback or damage, the checkpoint may be one of an earlier phase.
        self.steps, self._went_back = phases[-1].stop, phases[0].number != self.phase.number
        self.phase = self.phase if self._went_back else phases[0]
