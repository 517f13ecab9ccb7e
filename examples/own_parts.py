"""A feed-forward, a dataset and a callback of your own, in one script. Arguments are config overrides.

python examples/own_parts.py
torchrun --nproc-per-node 4 examples/own_parts.py parallel.tensor=2 parallel.pipeline=2
"""

import sys
from typing import Any

from torch import nn

import megadeep


class Tanh(nn.Sequential):
    def __init__(self, model: Any) -> None:
        super().__init__(nn.Linear(model.hidden, 96), nn.Tanh(), nn.Linear(96, model.hidden))


class Best(megadeep.Callback):
    """Logs the best loss so far, over all resumes."""

    loss = 100.0

    def on_step(self, trainer: megadeep.TrainerView, metrics: dict[str, Any]) -> None:
        metrics["best"] = self.loss = min(self.loss, metrics["loss"])

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss = state["loss"]


counting = [[(first + step * place) % 100 for place in range(65)] for first in range(100) for step in (1, 3)]
small = ["run.dir=runs/own-parts", "model.layers=4", "train.steps=10", "model.ffn_class=__main__:Tanh"]
config = megadeep.load_config("tiny", [*small, *(word for word in sys.argv[1:] if not word.startswith("--"))])
megadeep.Trainer(config, callbacks=[Best()], dataset=counting).fit()
