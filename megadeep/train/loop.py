"""One start of a run on one rank, from the decision where its weights come from to its last save."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from torch.profiler import record_function

from megadeep.config.programme import PhasePlan
from megadeep.config.ranks import check_launched_ranks
from megadeep.config.whole import Config
from megadeep.data.user_dataset import Dataset
from megadeep.garbage import sparing_older_objects
from megadeep.model.own.loss_class import LossClass, try_loss
from megadeep.monitor.time_shares import DATA_WAIT
from megadeep.runtime.agreement import check_same, settings
from megadeep.runtime.device import peak_memory
from megadeep.runtime.session import Session
from megadeep.runtime.step_agreement import StepAgreement
from megadeep.runtime.stopping import StopRequest
from megadeep.train import announcing
from megadeep.train.batches import Feed
from megadeep.train.benchmarks import Benchmarks
from megadeep.train.callback import Callback, Metrics, States
from megadeep.train.checkpoints import CheckpointManager
from megadeep.train.cuda_graphs import use_cuda_graphs
from megadeep.train.held_failure import CutShort, HeldFailure
from megadeep.train.hooks import Hooks
from megadeep.train.metrics import (
    Readings,
    StepLog,
    next_step,
    seconds_at_peak,
    step_metrics,
    validation_losses,
)
from megadeep.train.phase import Phase, PhaseBuilder
from megadeep.train.profiling import traced
from megadeep.train.resume import ResumePlan, plan_resume
from megadeep.train.run_folder import RunFolder
from megadeep.train.view import State, TrainerView, hide, show

_AUDIT_EVERY = 100  # steps between comparisons of the ranks' copies of the weights
_LAST_LINES_SECONDS = 5  # that a failing run waits for its logs
_NO_READINGS = Readings()


class Result(NamedTuple):
    """How a run stands when `fit` returns."""

    step: int
    checkpoint: Path  # of that step
    metrics: Metrics  # the last line of metrics.jsonl
    stop_reason: str | None  # None: all steps are trained


@dataclass(frozen=True)
class Job:
    """The objects that last from a job's start to its end, through its phases and rollbacks."""

    view: TrainerView
    session: Session
    folder: RunFolder
    stop: StopRequest
    hooks: Hooks
    benchmarks: Benchmarks
    checkpoints: CheckpointManager
    agreement: StepAgreement
    failure: HeldFailure
    has_dataset: bool
    began: float


def train(
    view: TrainerView,
    config: Config,
    callbacks: Sequence[Callback],
    dataset: Dataset | None,
    first_states: States,
    session: Session,
    stop: StopRequest,
) -> Result:
    began, world, resources = time.monotonic(), session.world, session.resources
    check_same(settings(config), world, session.hosts)
    agreement = StepAgreement(world, session.device)
    failure = resources.enter_context(closing(HeldFailure(session, agreement, config.run.silence_seconds)))

    # Decide and check. No file changes until all of it has passed.
    folder = resources.enter_context(closing(RunFolder(Path(config.run.dir))))
    folder.lock_if_present(session)
    plan = world.on_leader(lambda: plan_resume(config, session.progressed))
    if session.launch.address:  # A process on its own has been checked as it started.
        world.together(lambda: check_launched_ranks(plan.phases, world.size), alike=True)
    builder = PhaseBuilder(plan, dataset, session)
    vocabulary = builder.vocabulary
    _try_losses(plan.phases, vocabulary.size, session)
    benchmarks = Benchmarks(plan.phases, vocabulary.tokenizer, session)
    hooks = Hooks(view, callbacks, plan.phases, first_states, session, failure)

    folder.enter(session, plan.identity)
    announcing.decision(plan, folder, session)
    for notice in benchmarks.notices:
        session.console.warn(notice)
    checkpoints, has_dataset = CheckpointManager(plan, folder, hooks, session), dataset is not None
    job = Job(
        view, session, folder, stop, hooks, benchmarks, checkpoints, agreement, failure, has_dataset, began
    )
    resources.callback(hide, view)
    resources.callback(hooks.close)
    try:
        outcome = Loop(job, builder.build(plan), is_first=True).run()
        while isinstance(outcome, ResumePlan):  # for the next phase, or for a rollback
            outcome = Loop(job, builder.build(outcome), is_first=False).run()
    finally:
        folder.backlog.settle(_LAST_LINES_SECONDS)
    return outcome


def _try_losses(phases: Sequence[PhasePlan], vocab_size: int, session: Session) -> None:
    """Each rank tries the `train.loss_class` of every phase."""
    for config in (phase.config for phase in phases):
        if config.train.loss_class:
            own = LossClass.of(config.train.loss_class, config.model, vocab_size)
            session.world.together(partial(try_loss, own, session.device))


class Loop:
    """The steps from one load of the weights to the next, or to the end of the job."""

    def __init__(self, job: Job, phase: Phase, is_first: bool) -> None:
        self.job, self.phase, self.is_first = job, phase, is_first
        plan = phase.plan
        self.state = State(job.session, job.folder, job.stop, job.failure, phase, plan.progress, plan.skipped)
        stop_after = phase.config.train.stop_after
        last = phase.steps.stop if stop_after is None else min(phase.steps.stop, stop_after)
        self.feed = Feed(phase.batches, plan.progress, plan.skipped, last, phase.engine.reads_data)
        self.log = StepLog(job.folder, job.session.console, phase.plan.phases[-1].stop)
        self.seconds = 0.0  # since the start, by rank 0's clock
        self.save_due = False
        self.stop_reason: str | None = None

    def run(self) -> ResumePlan | Result:
        job, state, checkpoints = self.job, self.state, self.job.checkpoints
        show(job.view, state)
        if job.has_dataset:  # Even after a failure, nothing reads it once `fit` has returned.
            self.phase.resources.callback(self.feed.settle)
        with sparing_older_objects(), closing(self.feed):
            self._begin()
            while self._goes_on():
                if self.save_due:
                    self.save_due = False
                    checkpoints.save(state)
                job.session.progressed()
                self._before_step()
                if self._goes_on(unless_stopped=False):
                    self._after_step(self._step())

            if job.failure.is_agreed:
                self._fail()
            if state.rollback is None:
                checkpoints.save(state, stream=True)
                if self.stop_reason or job.failure.is_agreed or state.progress.step >= job.view.last_step:
                    return self._end()
            plan = checkpoints.restore(state, state.rollback)
        job.folder.backlog.wait()
        show(job.view, None)
        return plan

    def _goes_on(self, unless_stopped: bool = True) -> bool:
        is_ended = self.job.failure.is_agreed or self.state.rollback or (unless_stopped and self.stop_reason)
        return not is_ended and self.state.progress.step < self.phase.steps.stop

    def _begin(self) -> None:
        job, state, phase = self.job, self.state, self.phase
        saved = phase.plan.source.continued
        job.hooks.load(phase.steps, saved.callbacks if saved else {})
        announcing.load(state, self.is_first)
        if phase.is_new and phase.config.train.cuda_graphs:
            use_cuda_graphs(phase, job.folder, job.session)
        if phase.is_new:
            job.hooks.start()
            job.hooks.notify("on_phase")
        if phase.plan.undone:
            job.hooks.notify("on_rollback")
        job.checkpoints.adopt(state)
        if job.session.world.leads:
            job.folder.look()
        self._agree()

    def _before_step(self) -> None:
        self.job.hooks.notify_users("before_step")
        if self.job.hooks.has_before_step:
            self._agree()
        self.job.hooks.notify_ours("before_step")

    def _step(self) -> Metrics:
        job, state, engine, config = self.job, self.state, self.phase.engine, self.phase.config
        before, every = state.progress, config.monitor.layers_every
        with traced(state):
            began = time.perf_counter()
            with record_function(DATA_WAIT):
                first_sample, batches = self.feed.take(before)
            fetched = time.perf_counter()
            after, lr = next_step(config, before, first_sample)
            result = state.result = engine.step(batches, lr, bool(every) and after.step % every == 0)
            seconds = time.perf_counter() - began
            counted = {
                "updates": before.updates + (result.fault is None),
                "tokens": before.tokens + result.tokens,
            }
            state.progress = after.model_copy(update=counted)
        if job.has_dataset:  # From here to the next step, only this thread may read it.
            self.feed.settle()
        if error := self.feed.failure_ahead():
            job.failure.hold(error)
        at_peak = seconds_at_peak(result.flops, engine.compute, self.phase.layout.ranks)
        readings, memory = self._agree(
            Readings(result.loss, result.grad_norm, seconds, fetched - began, at_peak)
        )
        added = {f"loss/{name}": value for name, value in result.added_losses.items()}
        return step_metrics(before, state.progress, first_sample, lr, readings, memory) | added

    def _after_step(self, metrics: Metrics) -> None:
        job, state, phase, step = self.job, self.state, self.phase, self.state.progress.step
        if step == phase.steps.start + 1:
            announcing.first_step(state)
            job.checkpoints.prepare(state)
        if step % _AUDIT_EVERY == 0:
            phase.engine.audit(job.session.world)
        if job.hooks.has_users:  # They may have kept the model's parameters.
            phase.engine.overlap.await_weights()
        every = phase.config.train.eval_every
        validated = self._validate() if step == phase.steps.stop or (every and step % every == 0) else {}
        metrics |= validated
        ours = dict(metrics)
        if validated:
            job.hooks.notify("on_eval", metrics)
        job.hooks.notify_users("on_step", metrics)
        metrics = ours | job.hooks.loggable(metrics)
        if job.hooks.has_users:  # Ours ask for the same on all ranks, which saves this collective.
            self._agree()
        if job.session.world.leads:
            self.log.add(ours, metrics, job.view.result)
            job.folder.backlog.add(job.folder.look)  # What it finds counts after the next step.
        job.hooks.notify_ours("on_step", metrics)
        self.save_due |= job.checkpoints.is_due(state, self.seconds)

    def _validate(self) -> Metrics:
        """Returns the validation losses and the benchmarks' results, as far as the phase has them."""
        job, phase, losses = self.job, self.phase, {}
        if len(phase.data.valid):
            try:
                with job.failure.reading() as failed:
                    losses = validation_losses(phase, job.session, failed)
            except CutShort:
                return {}
        return losses | job.benchmarks.accuracies(phase)

    def _agree(self, readings: Readings = _NO_READINGS) -> tuple[Readings, int]:
        """Shares the ranks' requests (stop, save, roll back) and peak memory, in one small collective."""
        job, state, world, reason = self.job, self.state, self.job.session.world, self._reason_to_stop()
        peak = peak_memory(job.session.device, self.phase.config.train.cuda_graphs)
        flags = [bool(reason), state.save_asked, state.rollback is not None, job.failure.is_news]
        counts, (self.seconds, *figures) = job.agreement(
            [peak, *flags, *job.checkpoints.offer()], [time.monotonic() - job.began, *readings]
        )
        memory, stops, saves, rolls_back, has_failed, *of_checkpoints = counts
        if has_failed:
            job.failure.share()
        self.save_due, state.save_asked = self.save_due or bool(saves), False
        self.stop_reason = next(filter(None, world.all_gather(reason))) if stops else None
        if rolls_back:
            state.rollback = next(filter(None, world.all_gather(state.rollback)))
        job.checkpoints.accept(state, of_checkpoints)
        return Readings(*figures), memory

    def _reason_to_stop(self) -> str | None:
        job, train, step = self.job, self.phase.config.train, self.state.progress.step
        if step >= job.view.last_step:
            return None
        if job.stop.reason:
            return job.stop.reason
        if job.checkpoints.mirroring and job.checkpoints.mirroring.refusal:
            return "checkpoint.mirror"
        if train.stop_after is not None and step >= train.stop_after:
            return "train.stop_after"
        if train.stop_minutes is not None and time.monotonic() - job.began >= 60 * train.stop_minutes:
            return "train.stop_minutes"
        return "the STOP file" if job.folder.has_stop_file else None

    def _fail(self) -> NoReturn:
        """Saves what was trained, unless a rollback was about to undo it, and raises the held exception."""
        job, state = self.job, self.state
        saves = state.rollback is None and state.progress.step > 0
        if saves:
            job.checkpoints.save(state, stream=True)
        job.checkpoints.finish(state, briefly=True)
        job.failure.raise_it(job.folder.checkpoint(state.progress.step) if saves else None)

    def _end(self) -> Result:
        job, state, world = self.job, self.state, self.job.session.world
        if not job.failure.is_agreed:
            job.hooks.notify_ours("on_end")  # They fail a run whose model has diverged.
        if not job.failure.is_agreed:
            job.hooks.notify_users("on_end")
            job.failure.agree()
        if job.failure.is_agreed:
            self._fail()
        not_uploaded = job.checkpoints.finish(state)
        world.on_leader(lambda: announcing.end(state, self.stop_reason, not_uploaded))
        step = state.progress.step
        return Result(
            step, job.folder.checkpoint(step), world.on_leader(job.folder.metrics.last), self.stop_reason
        )
