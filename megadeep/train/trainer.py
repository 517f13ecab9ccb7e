"""The trainer: it resumes, takes steps, and calls the callbacks."""

import gc
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.profiler import record_function

from megadeep.checkpoint.manifest import Progress, RunRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import Location
from megadeep.config.programme import Stretch, programme
from megadeep.config.whole import Config
from megadeep.data import Data
from megadeep.data.user_dataset import Dataset
from megadeep.garbage import sparing_older_objects
from megadeep.monitor.time_shares import DATA_WAIT
from megadeep.optim.lr_schedule import learning_rate, learning_rate_by_tokens
from megadeep.parallel.layout import Layout
from megadeep.runtime.agreement import check_same, settings
from megadeep.runtime.console import Console
from megadeep.runtime.device import peak_memory
from megadeep.runtime.process_group import destroy_groups_but, process_groups
from megadeep.runtime.session import Session
from megadeep.runtime.step_agreement import StepAgreement
from megadeep.runtime.stopping import StopRequest
from megadeep.train.batches import Batches, Feed, Ranges
from megadeep.train.callback import Callback, CallbackList, Metrics, States
from megadeep.train.callbacks.mirroring import Mirroring
from megadeep.train.inputs import check_mirror
from megadeep.train.metrics import Readings, seconds_at_peak, step_metrics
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
from megadeep.train.run_folder import RunFolder
from megadeep.train.saving import Saving
from megadeep.train.setup import Opened, build_engine, open_callbacks, open_inputs
from megadeep.train.start import Result, start
from megadeep.world import World

if TYPE_CHECKING:
    from megadeep.engine.engine import Engine

_NO_READINGS = Readings()
_LAST_LINES_SECONDS = 5  # that a failing run waits for its logs


class Trainer:
    """Trains a model, or goes on from the newest whole checkpoint in `config.run.dir`.

    `dataset` replaces `data.train`: anything with `len()` whose items are `data.seq_len` + 1 token ids.
    """

    # While it runs.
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
    folder: RunFolder
    saving: Saving
    batches: Batches
    restored: Restored  # by the start, or by the latest rollback
    saved_step: int | None  # of the newest checkpoint
    skipped: Ranges  # samples that training passes over
    progress: Progress
    seconds: float  # since this start, by rank 0's clock
    stop_reason: str | None
    _went_back: bool  # to a checkpoint of an earlier phase

    def __init__(
        self, config: Config, callbacks: Iterable[Callback] = (), dataset: Dataset | None = None
    ) -> None:
        self.config, self.callbacks, self.dataset = config, list(callbacks), dataset
        self._first_states: States = {}
        if not isinstance(config, Config):
            raise TypeError(f"config must come from megadeep.load_config, not be a {type(config).__name__}")
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks must be instances of megadeep.Callback, but one is {callback!r}")

    def fit(self) -> Result:
        """Returns when the run is done or stopped. Under a launcher, every rank calls it."""
        gc.collect()  # An earlier trainer is full of cycles, and may still hold the GPU's memory.
        with StopRequest().listening() as stop, torch.enable_grad():
            return start(lambda: self, stop, raises=True)

    # For callbacks.

    @property
    def step(self) -> int:
        """The steps done."""
        return self.progress.step

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def goes_on(self) -> bool:
        """Whether this start is only the job's move to another phase."""
        return self._handed_on is not None

    @property
    def model(self) -> nn.Module:
        """This rank's share of the model."""
        self.engine.overlap.await_weights()
        return self.engine.stage

    def stop(self, reason: str = "a callback") -> None:
        """Has all ranks save and stop after this step. Any one rank may call it."""
        self._stop.ask(reason)

    def save(self) -> None:
        """Has all ranks save after this step. Any one rank may call it."""
        self._save_asked = True

    def checkpoints_up_to(self, last: int) -> Sequence[Location]:
        """The run folder's, newest first; or, if it has none, the mirror's."""
        own = [self.store.path(step) for step in self.store.steps() if step <= last]
        return own or (self.mirror.up_to(last) if self.mirror else [])

    def roll_back(self, to_step: int | None) -> None:
        """Returns to the newest whole checkpoint up to a step or, with None, to the seed, on all ranks."""
        self.saving.wait()
        later = self.progress
        paths = [] if to_step is None else self.world.on_leader(lambda: self.checkpoints_up_to(to_step))
        self._load(ResumeSource("seed" if to_step is None else "resume", paths))
        given_up = later.steps_given_up + later.step - self.step
        self.progress = self.progress.model_copy(update={"steps_given_up": given_up})
        self.hooks.notify(lambda callback: callback.on_rollback(self))
        self._save_asked = self._save_due = False
        self._save_if_borrowed()
        self._agree()

    # One start of a run, on one rank.

    def fit_in(self, session: Session, stop: StopRequest) -> Result:
        """`fit`, for a rank that has joined its job."""
        self._stop, self._began = stop, time.monotonic()
        self._save_asked = self._save_due = False  # by this rank; as all ranks have agreed
        self._agreement = StepAgreement(session.world, session.device)
        self.check(session)
        self.folder = session.resources.enter_context(closing(RunFolder(Path(self.config.run.dir))))
        self.folder.enter(session)
        self.session = session._replace(resources=session.resources.enter_context(ExitStack()))  # a phase's
        try:
            self._train_phases()
        finally:
            self.folder.backlog.settle(_LAST_LINES_SECONDS)
        metrics = self.world.on_leader(self.folder.metrics.last)
        return Result(self.step, self.store.path(self.step), metrics, self.stop_reason)

    def check(self, session: Session) -> None:
        """Opens the callbacks and the data, and checks all that needs no model. It changes no file."""
        self.session, self.world, self.console = session, session.world, session.console
        self._handed_on: ResumeSource | None = None  # by the phase before
        self.programme, self.store = self.config, Store(Path(self.config.run.dir))
        session.resources.callback(setattr, self, "config", self.programme)
        check_same(settings(self.config), self.world, session.hosts)
        self.world.together(lambda: check_mirror(self.config), alike=True)
        url = self.config.checkpoint.mirror
        self.mirror = session.resources.enter_context(closing(Mirroring(self, url))) if url else None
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

    def _train_phases(self) -> None:
        """Each is built anew, and loads the checkpoint that the one before has left, as a resume would."""
        lasting_groups, unsaved = process_groups(), None
        while True:
            self.build()
            if unsaved:  # what a rollback has learned
                self.progress, self.skipped, states = unsaved
                self.hooks.load_fields(states)
            self.saving = self.session.resources.enter_context(closing(Saving(self)))
            self._feed = self.session.resources.enter_context(closing(Feed(self.engine.reads_data)))
            with sparing_older_objects():
                self._train()
                unsaved = (
                    (self.progress, self.skipped, self.hooks.manifest_fields()) if self._went_back else None
                )
                if not unsaved:
                    self.saving.save(stream=True)
                if not unsaved and (self.stop_reason or self.step >= self.steps):
                    self.hooks.notify(lambda callback: callback.on_end(self), reverse=True)
                    return
            self._release()
            destroy_groups_but(lasting_groups)

    def _train(self) -> None:
        notify = self.hooks.notify
        if self.world.leads:
            self.folder.look()
        self._agree()
        notify(lambda callback: callback.on_start(self))
        self._save_if_borrowed()
        self._agree()
        while self.step < self.phase.stop and not self.stop_reason and not self._went_back:
            if self._save_due:
                self._save_due = False
                self.saving.save()
            self.session.progressed()
            notify(lambda callback: callback.before_step(self))
            self.metrics = self._take_step()
            if self.hooks.users:  # They may have kept the model's parameters.
                self.engine.overlap.await_weights()
            notify(lambda callback: callback.on_step(self, self.metrics))
            if self.hooks.users:
                self._agree()
            else:  # Ours ask for the same on all ranks, which saves a second collective.
                self._save_due, self._save_asked = self._save_asked, False

    def _save_if_borrowed(self) -> None:
        """Another run may prune its checkpoint, and a mirror may go down."""
        if self.restored.kind != "seed" and self.saved_step is None and not self._went_back:
            self.saving.save(stream=True)

    def _release(self) -> None:
        """Gives back a phase's memory, threads and trackers, before the next one takes its own."""
        self.engine.overlap.await_weights()
        if self.session.device.type == "cuda":
            torch.cuda.synchronize()
        self.folder.backlog.wait()
        self.world.barrier()
        self.session.resources.close()
        kind, path = self.restored.kind, self.restored.checkpoint
        if not self._went_back:
            kind, path = "resume", self.store.path(self.step)
        self._handed_on, self._save_due = ResumeSource(kind, [path] if path else []), False
        del self.engine, self.saving, self._feed, self.batches, self.restored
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

    def _take_step(self) -> Metrics:
        config, before, began = self.config, self.progress, time.perf_counter()
        step, every = before.step + 1, config.monitor.layers_every
        read = before.tokens_read + config.tokens_per_step
        in_warmup = read if step <= max(config.optimizer.warmup_steps, 1) else before.tokens_in_warmup
        if config.train.tokens is None:
            lr = learning_rate(config.optimizer, step, config.train.steps or 0)
        else:
            lr = learning_rate_by_tokens(config.optimizer, step, read, in_warmup, config.train.tokens)
        with record_function(DATA_WAIT):
            first, batches = self._feed.take(self.batches, before, self.skipped, self.phase.stop)
        fetched = time.perf_counter()
        result = self.step_result = self.engine.step(batches, lr, bool(every) and step % every == 0)
        seconds = time.perf_counter() - began
        self.progress = Progress(
            step=step,
            updates=before.updates + (result.fault is None),
            samples=first + config.train.global_batch,
            tokens=before.tokens + result.tokens,
            tokens_read=read,
            tokens_in_warmup=in_warmup,
            steps_given_up=before.steps_given_up,
            samples_given_up=before.samples_given_up + first - before.samples,
        )
        at_peak = (
            seconds_at_peak(self.engine.spec, batches, self.engine.compute, self.layout)
            if self.world.leads
            else 0
        )
        readings, memory = self._agree(
            Readings(result.loss, result.grad_norm, seconds, fetched - began, at_peak)
        )
        if self.world.leads:
            self.folder.backlog.add(self.folder.look)  # What it finds counts after the next step.
        return step_metrics(before, self.progress, first, lr, readings, memory)

    def _agree(self, readings: Readings = _NO_READINGS) -> tuple[Readings, int]:
        """One small collective carries all that the ranks must act on together, and their peak memory."""
        world, saver = self.world, self.saving.saver
        reason = self._reason_to_stop()
        flags = [bool(reason), self._save_asked, saver.busy, saver.failed, self.folder.gone]
        figures = [time.monotonic() - self._began, *readings]
        peak = peak_memory(self.session.device, self.config.train.cuda_graphs)
        (memory, uploads, *raised), (self.seconds, *figures) = self._agreement(
            [peak, self.mirror.status if self.mirror else 0, *flags], figures
        )
        stopping, saving, writing, save_failed, gone = map(bool, raised)
        self._save_due, self._save_asked = self._save_due or saving, False
        self.stop_reason = next(filter(None, world.all_gather(reason))) if stopping else None
        if gone or save_failed:
            self.saving.rescue_if_gone()
        if self.mirror:
            self.mirror.advance(uploads, writing)
        if save_failed or not writing:
            self.saving.wait()
        return Readings(*figures), memory

    def _reason_to_stop(self) -> str | None:
        train = self.config.train
        if self.step >= self.steps:
            return None
        if self._stop.reason:
            return self._stop.reason
        if train.stop_after is not None and self.step >= train.stop_after:
            return "train.stop_after"
        if train.stop_minutes is not None and time.monotonic() - self._began >= 60 * train.stop_minutes:
            return "train.stop_minutes"
        return "the STOP file" if self.folder.has_stop_file else None
