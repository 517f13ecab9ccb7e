"""The branches F of a layer, attention and feed-forward. Each maps [held tokens, hidden] to the same."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megadeep.config.model import ModelConfig
from megadeep.model.context import Context, EncoderOutput
from megadeep.model.norms import HeadNorm
from megadeep.model.runtime import Runtime
from megadeep.ops.attention import Heads
from megadeep.parallel.linear import Branch, ColumnParallelLinear, Matrix, RowParallelLinear


@dataclass(frozen=True)
class Projections:
    """Makes one sublayer's linear layers, with whole-model names, and β where the rule puts it."""

    prefix: str
    config: ModelConfig
    beta: float
    runtime: Runtime

    @property
    def heads(self) -> Heads:
        """This rank's share of them."""
        config, ranks = self.config, self.runtime.group.size
        return Heads(config.heads // ranks, config.key_heads // ranks, config.head_width)

    def from_stream(
        self, fanned_out: bool = False, adds_bias_gradient: bool = True, **outputs: int
    ) -> ColumnParallelLinear:
        projections = [self._one(role, self.config.hidden, width) for role, width in outputs.items()]
        group, backend = self.runtime.group, self.runtime.backend
        return ColumnParallelLinear(projections, group, backend, fanned_out, adds_bias_gradient)

    def to_stream(self, role: str, inputs: int) -> RowParallelLinear:
        projection = self._one(role, inputs, self.config.hidden)
        return RowParallelLinear(projection, self.runtime.group, self.runtime.backend)

    def head_norm(self, role: str) -> HeadNorm | None:
        if not self.config.qk_norm:
            return None
        return HeadNorm(f"{self.prefix}.{role}_norm", self.config, self.runtime.group)

    def _one(self, role: str, inputs: int, outputs: int) -> Matrix:
        gain = self.config.gain(role, self.beta)
        return Matrix(f"{self.prefix}.{role}", inputs, outputs, gain, self.config.bias)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, make: Projections) -> None:
        super().__init__()
        self.heads, key_width = make.heads, config.key_heads * config.head_width
        # A norm between the projection and attention keeps the bias's gradient from attention's kernel.
        self.hands_bias_on = make.runtime.backend.attention_adds_bias_gradient and not config.qk_norm
        self.qkv = make.from_stream(
            adds_bias_gradient=not self.hands_bias_on, q=config.attention_width, k=key_width, v=key_width
        )
        self.q_norm, self.k_norm = make.head_norm("q"), make.head_norm("k")
        self.out, self.backend = make.to_stream("out", config.attention_width), make.runtime.backend

    def forward(self, x: Tensor, context: Context) -> Branch:
        qkv, heads, rotation, backend = self.qkv(x), self.heads, context.rotation, self.backend
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys, values = qkv.split(
                [heads.queries * heads.width, *2 * [heads.keys * heads.width]], 1
            )
            qkv = torch.cat([self.q_norm(queries), self.k_norm(keys), values], dim=1)
        if context.cache is None:
            bias = self.qkv.bias if self.hands_bias_on else None
            return self.out(backend.self_attention(qkv, heads, context.pattern, rotation, bias))
        qkv = qkv if rotation is None else backend.rotate(qkv, heads, rotation)
        q, kv = qkv.tensor_split([heads.queries * heads.width], dim=1)
        kv = context.cache.extended(self, kv)
        return self.out(backend.attention(q.contiguous(), kv, heads, context.pattern))


class CrossAttention(nn.Module):
    def __init__(self, config: ModelConfig, make: Projections) -> None:
        super().__init__()
        self.heads, key_width = make.heads, config.key_heads * config.head_width
        self.q = make.from_stream(q=config.attention_width)
        self.kv = make.from_stream(fanned_out=True, k=key_width, v=key_width)
        self.q_norm, self.k_norm = make.head_norm("q"), make.head_norm("k")
        self.out, self.backend = make.to_stream("out", config.attention_width), make.runtime.backend

    def forward(self, x: Tensor, context: Context) -> Branch:
        encoded, cache = context.encoded, context.cache
        assert encoded is not None
        kv = self._read(encoded) if cache is None else cache.once(self, lambda: self._read(encoded))
        q = self.q(x) if self.q_norm is None else self.q_norm(self.q(x))
        return self.out(self.backend.attention(q, kv, self.heads, encoded.pattern))

    def _read(self, encoded: EncoderOutput) -> Tensor:
        """The keys and values of the encoder's output."""
        kv = self.kv(encoded.read())
        if self.k_norm is None:
            return kv
        keys, values = kv.chunk(2, dim=1)
        return torch.cat([self.k_norm(keys), values], dim=1)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, make: Projections) -> None:
        super().__init__()
        self.activation = make.runtime.backend.activation(config.activation)
        width = config.ffn_width
        widths = {"up": width, "gate": width} if config.activation == "swiglu" else {"up": width}
        self.up = make.from_stream(fanned_out=False, adds_bias_gradient=False, **widths)
        self.down = make.to_stream("down", width)

    def forward(self, x: Tensor, context: Context) -> Branch:
        return self.down(self.up(x), self.activation, self.up.bias)
