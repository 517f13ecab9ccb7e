"""Warns when the loss is stuck at the data's unigram entropy."""

from dataclasses import asdict
from typing import Any

from megadeep.monitor.plateau import PlateauWatch, entropy_of_samples
from megadeep.train.callback import Callback, Metrics
from megadeep.train.view import TrainerView


class PlateauWarning(Callback):
    """Warns once if the model has learned how often tokens occur, and nothing more."""

    def __init__(self) -> None:
        self.watch = PlateauWatch()
        self._first_sample = 0
        self._entropy: float | None = None

    def on_phase(self, trainer: TrainerView) -> None:
        self._first_sample, self._entropy = trainer.progress.samples, None

    def on_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        if trainer.rank or trainer.result.fault is not None:
            return
        if (entropy := self.watch.observe(trainer.result.loss, lambda: self._measured(trainer))) is not None:
            trainer.warn(
                f"the loss is stuck at the data's unigram entropy ({entropy:.2f}): the model has learned how "
                "often tokens occur and nothing more. Lower optimizer.lr; `megadeep probe` can test rates"
            )
            trainer.event("plateau", unigram_entropy=entropy)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.watch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch = PlateauWatch(**state)

    def _measured(self, trainer: TrainerView) -> float:
        if self._entropy is None:
            self._entropy = entropy_of_samples(lambda each: trainer.samples(each).targets, self._first_sample)
        return self._entropy
