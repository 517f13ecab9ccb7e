"""The validation loss."""

import math
from typing import TYPE_CHECKING

from megadeep.data.sampling.samples import ValidationSamples
from megadeep.train.callback import Callback, Metrics

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer


class Validation(Callback):
    """Adds `valid_loss` and `valid_loss/NAME` every `train.eval_every` steps, and on a phase's last."""

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        every, data = trainer.config.train.eval_every, trainer.batches.data
        if not len(data.valid) or not (
            trainer.step == trainer.phase.stop or (every and trainer.step % every == 0)
        ):
            return

        def summed(samples: ValidationSamples) -> tuple[float, int]:
            trainer.session.progressed()
            return trainer.engine.summed_loss(*trainer.batches.validation(samples))

        parts = data.valid_by_name
        sums = {f"valid_loss/{name}": summed(part) for name, part in parts.items()}
        if data.valid.is_capped or sum(map(len, parts.values())) != len(data.valid):
            whole = summed(data.valid)
        else:  # The parts have read the same sequences.
            whole = sum(loss for loss, _ in sums.values()), sum(tokens for _, tokens in sums.values())
        for key, (loss, tokens) in ({"valid_loss": whole} | sums).items():
            metrics[key] = loss / tokens if tokens else math.nan
        trainer.hooks.notify(lambda callback: callback.on_eval(trainer, metrics))
