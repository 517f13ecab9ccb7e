"""Sends the metrics to TensorBoard and Weights & Biases."""

from contextlib import ExitStack, closing
from pathlib import Path

from megadeep.monitor.trackers import Trackers
from megadeep.runtime.backlog import Backlog
from megadeep.train.callback import Callback, Metrics
from megadeep.train.view import TrainerView


class TrackerLog(Callback):
    """Sends metrics to the trackers from a thread on rank 0, so that no step waits for them."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._feeding: tuple[Trackers, Backlog] | None = None

    def on_phase(self, trainer: TrainerView) -> None:
        self.on_exit(trainer)  # A phase may have other trackers than the one before.
        config = trainer.config
        trackers = Trackers(config.monitor, Path(config.run.dir), config.sections(), trainer.warn)
        if trainer.rank == 0 and trackers.active:
            enter = self._resources.enter_context
            self._feeding = enter(closing(trackers)), enter(closing(Backlog("trackers")))
            trackers.start(trainer.step)

    def on_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        if self._feeding is not None:
            trackers, backlog = self._feeding
            backlog.add(trackers.log, dict(metrics), trainer.result.layers)

    def on_rollback(self, trainer: TrainerView) -> None:
        if self._feeding is not None:
            trackers, backlog = self._feeding
            backlog.add(trackers.start, trainer.step)

    def on_exit(self, trainer: TrainerView) -> None:
        self._feeding = None
        self._resources.close()
