"""The trainer: it resumes, takes steps, and calls the callbacks."""

import gc
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import nn
from torch.profiler import record_function

from megadeep.checkpoint.manifest import Progress
from megadeep.config.whole import Config
from megadeep.data.user_dataset import Dataset
from megadeep.garbage import sparing_older_objects
from megadeep.monitor.time_shares import DATA_WAIT
from megadeep.optim.lr_schedule import learning_rate, learning_rate_by_tokens
from megadeep.runtime.device import peak_memory
from megadeep.runtime.process_group import destroy_groups_but, process_groups
from megadeep.runtime.session import Session
from megadeep.runtime.step_agreement import StepAgreement
from megadeep.runtime.stopping import StopRequest
from megadeep.train.batches import Feed
from megadeep.train.callback import Callback, Metrics
from megadeep.train.callbacks.mirroring import Mirroring
from megadeep.train.metrics import Readings, seconds_at_peak, step_metrics
from megadeep.train.parts import Parts
from megadeep.train.resume import (
    ResumeSource,
)
from megadeep.train.run_folder import RunFolder
from megadeep.train.saving import Saving
from megadeep.train.start import Result, start

_NO_READINGS = Readings()
_LAST_LINES_SECONDS = 5  # that a failing run waits for its logs


class Trainer(Parts):
    """Trains a model, or goes on from the newest whole checkpoint in `config.run.dir`.

    `dataset` replaces `data.train`: anything with `len()` whose items are `data.seq_len` + 1 token ids.
    """

    # While it runs.
    folder: RunFolder
    saving: Saving
    seconds: float  # since this start, by rank 0's clock
    stop_reason: str | None

    def __init__(
        self, config: Config, callbacks: Iterable[Callback] = (), dataset: Dataset | None = None
    ) -> None:
        self.config, self.callbacks, self.dataset = config, list(callbacks), dataset
        self._first_states = {}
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
    def rank(self) -> int:
        return self.world.rank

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
        self._check(session, lambda url: Mirroring(self, url))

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
            self.folder.backlog.wait()
            self._save_due = False
            del self.saving, self._feed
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
