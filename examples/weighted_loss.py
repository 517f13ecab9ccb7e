"""Train with a loss that weighs some tokens more than others, on any layout. From the repository's root:

PYTHONPATH=examples megadeep train tiny run.dir=runs/weighted train.steps=20 parallel.tensor=2 \\
    train.loss_class=weighted_loss:TokenWeighted 'model.options={ids: [10, 32, 46], weight: 0.2}'

With the byte tokenizer, those ids are the line break, the space and the full stop.
"""

from typing import Any

import torch
from torch import Tensor

import megadeep


class TokenWeighted(megadeep.Loss):
    """Multiplies the cross-entropy by `weight` wherever the label is one of `ids`."""

    weights: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        weights = torch.ones(config.vocab_size)
        weights[config.options["ids"]] = config.options["weight"]
        self.register_buffer("weights", weights)

    def forward(self, cross_entropy: Tensor, log_z: Tensor, labels: Tensor) -> Tensor:
        # Dividing by the sum of these weights would make the loss depend on the micro-batch.
        return cross_entropy * self.weights[labels]
