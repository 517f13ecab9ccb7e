"""A residual rule of your own: DeepNorm with a learned gate on each branch. From the repository's root:

PYTHONPATH=examples megadeep train tiny model.residual=gated_rule:Gated run.dir=runs/gated
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import megadeep
from megadeep.config.model import ModelConfig
from megadeep.rules import Depth


class Gated(megadeep.Rule):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(config.hidden))
        self.norm = nn.RMSNorm(config.hidden, config.eps)

    def forward(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return self.norm(self.alpha * x + 2 * self.gate.sigmoid() * branch(x))

    @staticmethod
    def constants(depth: Depth) -> tuple[float, float]:
        """α and β for the whole stack, whichever pipeline stage builds this layer."""
        return depth.sublayers**0.25, (4 * depth.sublayers) ** -0.25
