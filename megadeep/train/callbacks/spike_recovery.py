"""Responds to a loss spike: continues, stops, or rolls back and skips the batches around it."""

import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any, NoReturn

from pydantic import TypeAdapter

from megadeep.monitor.spikes import MAX_ATTEMPTS, Spike, SpikeWatch
from megadeep.train.callback import Callback, Metrics
from megadeep.train.view import TrainerView

_STATE = TypeAdapter(SpikeWatch)
_ADVICE = "Lower optimizer.lr, lengthen optimizer.warmup_steps, or look at layers.jsonl"
_LEAST_FIXED, _MOST_FIXED = 8, 32  # sequences


class SpikeRecovery(Callback):
    """Applies `monitor.on_spike`, keeps the last healthy checkpoint, and fails a run that ends diverged."""

    def __init__(self) -> None:
        self.watch = SpikeWatch()
        self._measured: tuple[int, float] | None = None  # a step, and its loss on the fixed batch
        self._saved_step: int | None = None
        self._before_rollback: SpikeWatch | None = None

    def on_phase(self, trainer: TrainerView) -> None:
        watch, loaded, self._measured = self.watch, trainer.loaded, None
        self._saved_step = None if loaded.kind == "new" else trainer.step
        is_new = not watch.levels
        if loaded.kind != "new" and (is_new or loaded.kind != "resume"):
            watch.healthy_checkpoint = trainer.step  # There is nothing else to go back to.
        if loaded.moves_the_loss:
            watch.window, is_new = [], True
        if is_new:
            watch.fixed_batch = trainer.progress.samples
            if not watch.saved_high:  # A harmed model's loss must not become the healthy level.
                watch.begin(trainer.step, self._fixed_loss(trainer))
        watch.harmed &= trainer.config.monitor.on_spike == "ignore" or trainer.step == trainer.last_step

    def on_rollback(self, trainer: TrainerView) -> None:
        self.on_phase(trainer)
        later, self._before_rollback = self._before_rollback, None
        if later is not None:
            self.watch.attempts, self.watch.troubled_step = later.attempts, later.troubled_step
            self.watch.healthy_checkpoint = self._saved_step

    def on_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        watch, result, suspected = self.watch, trainer.result, self.watch.suspect
        figures = result.loss, result.grad_norm, trainer.progress.samples
        next_loss = (lambda: self._next_loss(trainer)) if trainer.step == trainer.last_step else None
        if spike := watch.judge(trainer.step, *figures, lambda: self._fixed_loss(trainer), next_loss):
            self._answer(trainer, spike)
        elif suspected and not watch.suspect and self._saved_step is not None:
            watch.healthy_checkpoint = self._saved_step  # It was only an unusual batch.

    def before_save(self, trainer: TrainerView) -> None:
        watch, self._saved_step = self.watch, trainer.step
        watch.saved_high = watch.is_high(self._fixed_loss(trainer))
        if not (watch.suspect or watch.non_finite or watch.saved_high):
            watch.healthy_checkpoint = trainer.step

    def on_end(self, trainer: TrainerView) -> None:
        watch, fixed = self.watch, self._fixed_loss(trainer)
        if not math.isfinite(fixed):
            self._fail(trainer, "the model's loss is not finite", _ADVICE)
        if trainer.step < trainer.last_step:
            if watch.harmed:
                trainer.warn(f"the model has not recovered from a spike; {self._way_back(trainer)}")
        elif watch.has_diverged(fixed, lambda: self._next_loss(trainer)):
            risen = f"its loss on a fixed batch has risen from {watch.lowest_fixed:.3g} to {fixed:.3g}"
            self._fail(trainer, f"the model has diverged at the end of the run, as {risen}", _ADVICE)

    def kept_checkpoints(self) -> Collection[int]:
        return () if self.watch.healthy_checkpoint is None else (self.watch.healthy_checkpoint,)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.watch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch = _STATE.validate_python(state)

    def _fixed_loss(self, trainer: TrainerView) -> float:
        if self._measured is None or self._measured[0] != trainer.step:
            self._measured = trainer.step, _loss_from(trainer, self.watch.fixed_batch)
        return self._measured[1]

    def _next_loss(self, trainer: TrainerView) -> float:
        return _loss_from(trainer, trainer.progress.samples)

    def _answer(self, trainer: TrainerView, spike: Spike) -> None:
        watch, on_spike = self.watch, trainer.config.monitor.on_spike
        trainer.event("spike", spike.step, signal=spike.signal, value=spike.value, usual=spike.usual)
        trainer.warn(f"spike: {spike}")
        if on_spike == "stop":
            self._fail(trainer, str(spike), "monitor.on_spike=stop")
        if on_spike == "ignore":
            if spike.signal == "non-finite":
                self._fail(trainer, str(spike), f"such steps change no weight. {_ADVICE}")
            return
        if watch.attempts >= MAX_ATTEMPTS:
            tried = f"{MAX_ATTEMPTS} rollbacks did not get past step {watch.troubled_step}"
            self._fail(trainer, str(spike), f"{tried}, so single batches are not the cause. {_ADVICE}")
        skip = watch.next_attempt(spike, trainer.step, trainer.config.train.global_batch)
        trainer.roll_back(watch.healthy_checkpoint, skip)
        self._before_rollback = watch

    def _fail(self, trainer: TrainerView, trouble: str, diagnosis: str) -> NoReturn:
        trainer.event("stop", None, reason="spike", diagnosis=diagnosis, **trainer.progress.given_up)
        trainer.fail(f"{trouble}: {diagnosis}; {self._way_back(trainer)}")

    def _way_back(self, trainer: TrainerView) -> str:
        if (healthy := self.watch.healthy_checkpoint) is None:
            return "the run has no healthy checkpoint"
        return f"the last healthy checkpoint is {trainer.checkpoint(healthy)}"


def _loss_from(trainer: TrainerView, first_sample: int) -> float:
    size = min(_MOST_FIXED, max(_LEAST_FIXED, trainer.config.train.global_batch))
    return trainer.evaluate(range(first_sample, first_sample + size))
