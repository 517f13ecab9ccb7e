"""What a run does about a spike: go on, stop, or roll back and skip the batches around it."""

import math
from collections.abc import Collection
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from megadeep.errors import RunError
from megadeep.monitor.spikes import MAX_ATTEMPTS, Spike, SpikeWatch
from megadeep.train.callback import Callback, Metrics
from megadeep.train.changes import moves_the_loss

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer

_STATE = TypeAdapter(SpikeWatch)
_ADVICE = "Lower optimizer.lr, lengthen optimizer.warmup_steps, or look at layers.jsonl"


class SpikeRecovery(Callback):
    """Follows `monitor.on_spike`, and keeps the last healthy checkpoint from being pruned."""

    def __init__(self) -> None:
        self.watch = SpikeWatch()
        self._measured: tuple[int, float] | None = None  # a step, and its loss on the fixed batch

    def on_start(self, trainer: "Trainer") -> None:
        watch, restored, self._measured = self.watch, trainer.restored, None
        is_new = not watch.levels
        if restored.kind != "seed" and (is_new or restored.kind != "resume"):
            watch.healthy_checkpoint = trainer.step  # There is nothing else to go back to.
        if restored.order_changed or restored.data.changed or any(map(moves_the_loss, restored.changes)):
            watch.window, is_new = [], True
        if is_new:
            watch.fixed_batch = trainer.progress.samples
            if not watch.saved_high:  # A harmed model must not set the level by which it is judged.
                watch.begin(trainer.step, self._fixed_loss(trainer))
        watch.harmed &= trainer.config.monitor.on_spike == "ignore"

    on_rollback = on_start

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        watch, last = self.watch, trainer.step == trainer.steps
        suspected, figures = watch.suspect, (metrics["loss"], metrics["grad_norm"], trainer.progress.samples)
        if spike := watch.judge(trainer.step, *figures, lambda: self._fixed_loss(trainer), last):
            self._answer(trainer, spike)
        elif suspected and not watch.suspect and trainer.saved_step is not None:
            watch.healthy_checkpoint = trainer.saved_step  # It was only an unusual batch.

    def before_save(self, trainer: "Trainer") -> None:
        watch = self.watch
        watch.saved_high = watch.is_high(self._fixed_loss(trainer))
        if not (watch.suspect or watch.non_finite or watch.saved_high):
            watch.healthy_checkpoint = trainer.step

    def on_end(self, trainer: "Trainer") -> None:
        if not math.isfinite(self._fixed_loss(trainer)):
            trainer.world.on_leader(lambda: self._fail(trainer, "the model's loss is not finite", _ADVICE))
        if self.watch.harmed:
            trainer.console.warn(f"the model has not recovered from a spike; {self._way_back(trainer)}")

    def kept_checkpoints(self) -> Collection[int]:
        return () if self.watch.healthy_checkpoint is None else (self.watch.healthy_checkpoint,)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.watch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch = _STATE.validate_python(state)

    def _fixed_loss(self, trainer: "Trainer") -> float:
        if self._measured is None or self._measured[0] != trainer.step:
            self._measured = (
                trainer.step,
                trainer.engine.evaluate(*trainer.batches.fixed(self.watch.fixed_batch)),
            )
        return self._measured[1]

    def _answer(self, trainer: "Trainer", spike: Spike) -> None:
        later, step = self.watch, trainer.step
        if trainer.world.leads:
            trainer.folder.backlog.wait()  # The steps that led to it come first.
            trainer.console.warn(f"spike: {spike}")
            trainer.folder.event(
                "spike", spike.step, signal=spike.signal, value=spike.value, usual=spike.usual
            )
        if trainer.config.monitor.on_spike == "ignore" and spike.signal != "non-finite":
            return
        trainer.saving.wait()
        trainer.world.on_leader(lambda: self._give_up_if_due(trainer, spike))
        later.skip_around(spike, step, trainer.config.train.global_batch)
        trainer.roll_back(later.healthy_checkpoint)
        self.watch.learn_from(later, trainer.progress.samples)
        self.watch.healthy_checkpoint, trainer.skipped = trainer.saved_step, self.watch.skipped
        if trainer.world.leads:
            self._record(trainer, step)

    def _give_up_if_due(self, trainer: "Trainer", spike: Spike) -> None:
        watch, on_spike, healthy = self.watch, trainer.config.monitor.on_spike, self.watch.healthy_checkpoint
        if on_spike == "stop":
            self._fail(trainer, str(spike), "monitor.on_spike=stop")
        if on_spike == "ignore":
            self._fail(trainer, str(spike), f"such steps train nothing. {_ADVICE}")
        if watch.attempts >= MAX_ATTEMPTS:
            tried = f"{MAX_ATTEMPTS} rollbacks did not get past step {watch.troubled_step}"
            self._fail(trainer, str(spike), f"{tried}, so single batches are not the cause. {_ADVICE}")
        if healthy is not None and not trainer.checkpoints_up_to(healthy):
            self._fail(trainer, str(spike), "there is nothing to roll back to")

    def _fail(self, trainer: "Trainer", trouble: str, diagnosis: str) -> None:
        trainer.folder.event(
            "stop", trainer.step, reason="spike", diagnosis=diagnosis, **trainer.progress.given_up
        )
        raise RunError(f"{trouble}: {diagnosis}; {self._way_back(trainer)}")

    def _way_back(self, trainer: "Trainer") -> str:
        healthy = self.watch.healthy_checkpoint
        if healthy is None or not trainer.store.path(healthy).exists():
            return "the run has no healthy checkpoint"
        return f"the last good checkpoint is {trainer.store.path(healthy)}"

    def _record(self, trainer: "Trainer", from_step: int) -> None:
        watch, progress = self.watch, trainer.progress
        ahead = sum(max(0, stop - max(start, progress.samples)) for start, stop in watch.skipped)
        given_up = progress.given_up | {"samples_given_up": progress.samples_given_up + ahead}
        data = trainer.record.model_dump(include={"config", "data"})  # It may go on from an earlier start's.
        details = {"to_step": progress.step, "attempt": watch.attempts, "skipped": watch.skipped}
        trainer.folder.event("rollback", from_step, **details, **given_up, **data)
        for notice in trainer.restored.data.notices:
            trainer.console.say(notice)
        trainer.console.warn(
            f"rolled back to step {progress.step}; {ahead:,} sequences ahead will be skipped"
        )
