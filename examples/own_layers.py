"""Train with an attention and a feed-forward of your own, on any layout. From the repository's root:

PYTHONPATH=examples megadeep train tiny model.positions=learned parallel.pipeline=2 run.dir=runs/own \\
    model.attention_class=own_layers:GatedAttention model.ffn_class=own_layers:ConvFeedForward
PYTHONPATH=examples megadeep generate runs/own --prompt "The " --trust-code
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megadeep.config.model import ModelConfig


class GatedAttention(nn.Module):
    """Self-attention with a learned gate on each head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.hidden, 3 * config.hidden)
        self.gates = nn.Parameter(torch.zeros(config.heads, 1, 1))
        self.out = nn.Linear(config.hidden, config.hidden)

    def forward(self, x: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.gates), -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal)
        return self.out((2 * self.gates.sigmoid() * heads).transpose(1, 2).flatten(2))


class ConvFeedForward(nn.Module):
    """A squared-ReLU feed-forward whose first layer also reads the token before."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = nn.Conv1d(config.hidden, config.ffn_width, kernel_size=2)
        self.down = nn.Linear(config.ffn_width, config.hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(F.pad(x.mT, (1, 0))).mT.relu().square())
