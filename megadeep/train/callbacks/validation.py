"""The validation loss."""

from typing import TYPE_CHECKING

from megadeep.train.callback import Callback, Metrics

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer


class Validation(Callback):
    """Adds `valid_loss` to the metrics every `train.eval_every` steps, and on the last."""

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        train, step = trainer.config.train, trainer.step
        if step == train.steps or (train.eval_every and step % train.eval_every == 0):
            batches, count = trainer.batches.validation()
            if count:
                metrics["valid_loss"] = trainer.engine.evaluate(batches, count)
                trainer.hooks.notify(lambda callback: callback.on_eval(trainer, metrics))
