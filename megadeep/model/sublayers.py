"""The branches F of a layer: attention and the feed-forward network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from megadeep.config.model import ModelConfig
from megadeep.model.context import Context
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.linear import Branch, ColumnParallelLinear, Projection, RowParallelLinear


@dataclass(frozen=True)
class Projections:
    """Makes one sublayer's linear layers, with whole-model names, and β where the rule puts it."""

    prefix: str
    config: ModelConfig
    beta: float
    rate_group: str
    group: TensorGroup

    def from_stream(self, **outputs: int) -> ColumnParallelLinear:
        projections = [self._one(role, self.config.hidden, width) for role, width in outputs.items()]
        return ColumnParallelLinear(projections, self.rate_group, self.group)

    def to_stream(self, role: str, inputs: int) -> RowParallelLinear:
        return RowParallelLinear(self._one(role, inputs, self.config.hidden), self.rate_group, self.group)

    def _one(self, role: str, inputs: int, outputs: int) -> Projection:
        gain = self.beta if role in self.config.rule.scaled_by_beta else 1.0
        return Projection(f"{self.prefix}.{role}", inputs, outputs, gain)


def _split_heads(projected: tuple[Tensor, ...], width: int) -> list[Tensor]:
    return [x.view(*x.shape[:2], -1, width).transpose(1, 2) for x in projected]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    grouped = k.shape[1] != q.shape[1]
    heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    return heads.transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, make: Projections) -> None:
        super().__init__()
        self.head_width, key_width = config.head_width, config.key_heads * config.head_width
        self.qkv = make.from_stream(q=config.hidden, k=key_width, v=key_width)
        self.out = make.to_stream("out", config.hidden)

    def forward(self, x: Tensor, context: Context) -> Branch:
        q, k, v = _split_heads(self.qkv(x), self.head_width)
        if context.rotation is not None:
            q, k = context.rotation(q), context.rotation(k)
        return self.out(_attend(q, k, v, context.mask, context.causal))


class CrossAttention(nn.Module):
    def __init__(self, config: ModelConfig, make: Projections) -> None:
        super().__init__()
        self.head_width, key_width = config.head_width, config.key_heads * config.head_width
        self.q = make.from_stream(q=config.hidden)
        self.kv = make.from_stream(k=key_width, v=key_width)
        self.out = make.to_stream("out", config.hidden)

    def forward(self, x: Tensor, context: Context) -> Branch:
        assert context.memory is not None
        q, k, v = _split_heads(self.q(x) + self.kv(context.memory.read()), self.head_width)
        return self.out(_attend(q, k, v, context.memory.mask, causal=False))


def _swiglu(up: Tensor, gate: Tensor) -> Tensor:
    return F.silu(gate) * up


_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], list[str]]] = {
    "gelu": (F.gelu, ["up"]),
    "relu": (F.relu, ["up"]),
    "swiglu": (_swiglu, ["up", "gate"]),
}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, make: Projections) -> None:
        super().__init__()
        self.activation, roles = _ACTIVATIONS[config.activation]
        self.up = make.from_stream(**dict.fromkeys(roles, config.ffn_width))
        self.down = make.to_stream("down", config.ffn_width)

    def forward(self, x: Tensor, context: Context) -> Branch:
        return self.down(self.activation(*self.up(x)))
