"""The branches F of a layer, attention and feed-forward. Each maps [held tokens, hidden] to the same."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.model.context import Context, EncoderOutput
from megadeep.model.norms import AllHeadsNorm, HeadNorm, Norm, StreamsNorm
from megadeep.model.runtime import Runtime
from megadeep.ops.recomputing import origin_of, set_origin
from megadeep.parallel.linear import Branch, ColumnParallelLinear, PartlyFrozenLinear, RowParallelLinear


@dataclass(frozen=True)
class Pieces:
    """Makes a sublayer's linear layers and norms from the tensors that its description lists."""

    tensors: list[TensorSpec]
    config: ModelConfig
    runtime: Runtime
    recomputes_up: bool = False  # A feed-forward runs its first GEMM again in the backward pass.

    def from_stream(
        self, *roles: str, fanned_out: bool = False, adds_bias_gradient: bool = True
    ) -> ColumnParallelLinear | PartlyFrozenLinear:
        tensors, group, backend = self.of(*roles), self.runtime.group, self.runtime.backend
        if PartlyFrozenLinear.is_needed(tensors):
            return PartlyFrozenLinear(tensors, group, backend, fanned_out)
        return ColumnParallelLinear(tensors, group, backend, fanned_out, adds_bias_gradient)

    def to_stream(self, role: str) -> RowParallelLinear:
        return RowParallelLinear(self.of(role), self.runtime.group, self.runtime.backend)

    def norm(self, role: str) -> Norm | None:
        if not (tensors := self.of(role)):
            return None
        return (Norm if tensors[0].numel == self.config.hidden else StreamsNorm)(tensors, self.config)

    def head_norm(self, role: str) -> HeadNorm | AllHeadsNorm | None:
        kind = AllHeadsNorm if self.config.qk_norm == "all-heads" else HeadNorm
        return kind(tensors, self.config, self.runtime.group) if (tensors := self.of(role)) else None

    def of(self, *roles: str) -> list[TensorSpec]:
        return [tensor for tensor in self.tensors if tensor.role in roles]


class SelfAttention(nn.Module):
    def __init__(self, make: Pieces) -> None:
        super().__init__()
        self.heads = make.runtime.heads(make.config)
        # A norm or a transfer after the projection keeps the bias's gradient from attention's kernel.
        is_direct = not make.config.qk_norm and make.runtime.context_group.size == 1
        self.hands_bias_on = make.runtime.backend.attention_adds_bias_gradient and is_direct
        self.qkv = make.from_stream("q", "k", "v", adds_bias_gradient=not self.hands_bias_on)
        self.q_norm, self.k_norm = make.head_norm("q_norm"), make.head_norm("k_norm")
        self.out, self.backend = make.to_stream("out"), make.runtime.backend

    def forward(self, x: Tensor, context: Context) -> Branch:
        qkv, heads, rotation, backend = self.qkv(x), self.heads, context.rotation, self.backend
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys, values = qkv.split(
                [heads.queries * heads.width, *2 * [heads.keys * heads.width]], 1
            )
            qkv = torch.cat([self.q_norm(queries), self.k_norm(keys), values], dim=1)
        if context.cache is None and not context.routes:
            bias = self.qkv.bias if self.hands_bias_on else None
            return self.out(backend.self_attention(qkv, heads, context.pattern, rotation, bias))
        qkv = qkv if rotation is None else backend.rotate(qkv, heads, rotation)
        if context.cache is None:
            return self.out(context.routes[context.window].attend(qkv, heads, backend, context.lookahead))
        q, kv = qkv.tensor_split([heads.queries * heads.width], dim=1)
        kv = context.cache.extended(self, kv, context.window)
        return self.out(backend.attention(q.contiguous(), kv, heads, context.pattern))


class CrossAttention(nn.Module):
    def __init__(self, make: Pieces) -> None:
        super().__init__()
        self.heads = make.runtime.heads(make.config)
        self.q = make.from_stream("q")
        self.kv = make.from_stream("k", "v", fanned_out=True)
        self.q_norm, self.k_norm = make.head_norm("q_norm"), make.head_norm("k_norm")
        self.out, self.backend = make.to_stream("out"), make.runtime.backend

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
    def __init__(self, make: Pieces) -> None:
        super().__init__()
        self.activation = make.runtime.backend.layer_activation(make.config.activation)
        self.up = make.from_stream("up", "gate", adds_bias_gradient=False)
        self.down = make.to_stream("down")
        if make.recomputes_up:
            self.up.register_forward_hook(_offer_to_recompute)

    def forward(self, x: Tensor, context: Context) -> Branch:
        return self.down(self.up(x), self.activation, self.up.bias)


def _offer_to_recompute(linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    """As the layer's first hook, it sees the input and the output that no user's hook lies between."""
    recompute_x, source = origin_of(*inputs)
    set_origin(output, lambda saved: linear.forward(recompute_x(saved)), source)
