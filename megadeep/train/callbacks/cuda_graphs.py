"""Switches `train.cuda_graphs` on, and says what came of it."""

from functools import partial
from typing import TYPE_CHECKING

from megadeep.train.callback import Callback

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer


class CudaGraphs(Callback):
    def on_start(self, trainer: "Trainer") -> None:
        if not trainer.config.train.cuda_graphs:
            return
        if trainer.session.device.type != "cuda":
            _report(trainer, False, "this run is on a CPU")
        elif trainer.config.monitor.layers_every == 1:
            _report(trainer, False, "monitored steps are eager, and monitor.layers_every=1 monitors all")
        else:
            graphs = trainer.engine.use_graphs(trainer.world, partial(_report, trainer))
            trainer.session.resources.callback(graphs.abandon)


def _report(trainer: "Trainer", used: bool, reason: str) -> None:
    if used:
        trainer.console.say(f"CUDA graphs: {reason}")
    else:
        trainer.console.warn(f"train.cuda_graphs does nothing, and all ranks run eagerly: {reason}")
    if trainer.world.leads:
        trainer.folder.event("cuda_graphs", trainer.step, used=used, reason=reason)
