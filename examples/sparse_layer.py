"""A feed-forward that adds a loss of its own, which is logged as loss/sparsity. From the repository's root:

PYTHONPATH=examples megadeep train tiny model.ffn_class=sparse_layer:Sparse model.options.sparsity=0.01 \\
    run.dir=runs/sparse
"""

from torch import Tensor, nn

import megadeep
from megadeep.config.model import ModelConfig


class Sparse(nn.Module):
    """An L1 penalty drives its activations to zero."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.strength = config.options.get("sparsity", 0.01)
        self.up = nn.Linear(config.hidden, config.ffn_width)
        self.down = nn.Linear(config.ffn_width, config.hidden)

    def forward(self, x: Tensor) -> Tensor:
        activations = self.up(x).relu()
        megadeep.add_loss("sparsity", self.strength * activations.float().mean(dim=(1, 2)))
        return self.down(activations)
