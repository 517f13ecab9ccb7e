"""Checks on a run's health that change nothing in it."""

import functools
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from megadeep.monitor.plateau import PlateauWatch
from megadeep.train.callback import Callback, Metrics

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer

_AUDIT_EVERY = 100


class DriftAudit(Callback):
    """Ends a run whose ranks hold different copies of a parameter, before that state is saved."""

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        if trainer.step % _AUDIT_EVERY == 0:
            trainer.engine.audit(trainer.world)

    def before_save(self, trainer: "Trainer") -> None:
        trainer.engine.audit(trainer.world)


class PlateauWarning(Callback):
    """Warns once if the model has learned how often tokens occur, and nothing more."""

    def __init__(self) -> None:
        self.watch = PlateauWatch()

    def on_start(self, trainer: "Trainer") -> None:
        self._entropy = functools.cache(
            lambda: trainer.batches.unigram_entropy(trainer.restored.progress.samples)
        )

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        if not trainer.world.leads or trainer.step_result.fault is not None:
            return
        if (entropy := self.watch.observe(metrics["loss"], self._entropy)) is not None:
            trainer.console.warn(
                f"the loss is stuck at the data's unigram entropy ({entropy:.2f}): the model has learned how "
                "often tokens occur and nothing more. Lower optimizer.lr; `megadeep probe` shows how far"
            )
            trainer.folder.event("plateau", trainer.step, unigram_entropy=entropy)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.watch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch = PlateauWatch(**state)
