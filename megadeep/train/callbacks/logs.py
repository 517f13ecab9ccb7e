"""What rank 0 writes and says about each step. Threads do it, so no rank waits for a disk or tracker."""

from contextlib import closing
from typing import TYPE_CHECKING

from megadeep.engine.results import StepResult
from megadeep.monitor.trackers import Trackers
from megadeep.runtime.backlog import Backlog
from megadeep.train.callback import Callback, Metrics, as_json

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer

_PACE_SMOOTHING = 0.1


class MetricsLog(Callback):
    """Writes metrics.jsonl and layers.jsonl, and shows the progress."""

    def __init__(self) -> None:
        self._pace: float | None = None  # seconds a step

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        if trainer.hooks.users:
            metrics |= as_json(metrics, "a step's metrics")
        if trainer.world.leads:
            trainer.folder.backlog.add(self._log, trainer, dict(metrics), trainer.step, trainer.step_result)

    def _log(self, trainer: "Trainer", metrics: Metrics, step: int, result: StepResult) -> None:
        folder, console = trainer.folder, trainer.console
        if folder.gone:  # A failed write must not come before the rescue.
            return
        folder.layers.append(*({"step": step} | layer for layer in result.layers))
        folder.metrics.append(metrics)
        seconds, steps = metrics["step_seconds"], trainer.steps
        pace = self._pace = seconds + (1 - _PACE_SMOOTHING) * ((self._pace or seconds) - seconds)
        console.progress(step, steps, result.loss, result.tokens / pace, (steps - step) * pace)
        if "valid_loss" in metrics:
            named = (key.partition("/")[2] for key in metrics if key.startswith("valid_loss/"))
            parts = ", ".join(f"{name} {metrics[f'valid_loss/{name}']:.4f}" for name in named)
            console.say(f"step {step}: validation loss {metrics['valid_loss']:.4f}{parts and f' ({parts})'}")
        if result.fault is not None:
            console.warn(f"step {step} changed no weight: {result.fault}")
            folder.event("skip", step, **result.fault._asdict())

    def before_save(self, trainer: "Trainer") -> None:
        """A checkpoint must never be ahead of the logs on disk: its steps would not be logged again."""
        trainer.folder.sync()

    def on_rollback(self, trainer: "Trainer") -> None:
        if trainer.world.leads:
            trainer.folder.rewind(trainer.step)


class TrackerLog(Callback):
    """Copies the metrics to TensorBoard and Weights & Biases."""

    def on_start(self, trainer: "Trainer") -> None:
        if trainer.world.leads:
            trackers = Trackers(
                trainer.config.monitor, trainer.folder.path, trainer.record.config, trainer.console.warn
            )
            self._trackers = trainer.session.resources.enter_context(closing(trackers))
            self._backlog = trainer.session.resources.enter_context(closing(Backlog("trackers")))
            self._trackers.start(trainer.step)

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        if trainer.world.leads and self._trackers.active:
            self._backlog.add(self._trackers.log, dict(metrics), trainer.step_result.layers)

    def on_rollback(self, trainer: "Trainer") -> None:
        if trainer.world.leads:
            self._backlog.add(self._trackers.start, trainer.step)
