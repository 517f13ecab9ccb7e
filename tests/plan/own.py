"""A user's classes, for `plan` and the dry run."""

import torch
import torch.nn.functional as F
from torch import nn

import megadeep

BRANCHES = ["model.attention_class=tests.plan.own:Attention", "model.ffn_class=tests.plan.own:FeedForward"]
RULE = "model.residual=tests.plan.own:TwoStreams"


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv = nn.Linear(config.hidden, 3 * config.hidden)
        self.gates = nn.Parameter(torch.zeros(config.heads, 1, 1))
        self.out = nn.Linear(config.hidden, config.hidden)

    def forward(self, x, attn_mask, is_causal):
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.gates), -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal)
        return self.out((self.gates.sigmoid() * heads).transpose(1, 2).flatten(2))


class UnfusedAttention(Attention):
    def forward(self, x, attn_mask, is_causal):
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.gates), -1)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        return self.out(((q @ k.mT).masked_fill(later, -1e4).softmax(-1) @ v).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up = nn.Linear(config.hidden, config.ffn_width)
        self.down = nn.Linear(config.ffn_width, config.hidden)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Choosy(FeedForward):
    """The shapes of its tensors depend on their values."""

    def forward(self, x):
        chosen = x[..., 0] > 0
        return x.index_put((chosen,), super().forward(x[chosen]).to(x.dtype))


class TwoStreams(megadeep.Rule):
    """It runs its branch once for each stream. The first three sublayers have no gain."""

    def __init__(self, config, index):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(config.hidden)) if index > 2 else None

    def expand(self, embeddings):
        return torch.stack([embeddings, -embeddings], dim=-2)

    def forward(self, x, branch):
        total = x + torch.stack([branch(each) for each in x.unbind(-2)], dim=-2)
        return F.layer_norm(total, x.shape[-1:], self.gain)

    def collapse(self, stream):
        return stream[..., 0, :] - stream[..., 1, :]
