"""A run of one stack's layers. Each is built from its global number and the global depth."""

import torch.nn.functional as F
from torch import Tensor, nn

from megadeep import ops
from megadeep.model.context import Context
from megadeep.model.norms import Norm
from megadeep.model.own_layers import OwnClass, OwnLayer
from megadeep.model.passes import run_layer
from megadeep.model.residual import Residual, Stream, Wiring
from megadeep.model.runtime import Runtime
from megadeep.model.scaled_gradient import scale_gradient
from megadeep.model.spec import ModelSpec
from megadeep.model.sublayers import CrossAttention, FeedForward, Projections, SelfAttention
from megadeep.model.watcher import LayerWatcher, after_backward
from megadeep.parallel.shard import ParameterGroup, Shard, ShardedModule
from megadeep.rules import Depth

_SUBLAYERS = {"attn": SelfAttention, "cross": CrossAttention, "ffn": FeedForward}
_CLASS_KEYS = {"attn": "attention_class", "ffn": "ffn_class"}
_EMBEDDING_DROPOUT_SITE = 0


class Block(nn.Module):
    """One layer: self-attention, cross-attention where there is an encoder to read, and feed-forward."""

    def __init__(self, number: int, depth: Depth, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        config, rule, (alpha, beta) = spec.config, spec.config.rule, spec.constants_of(depth)
        gentle = rule.gentle_first_layer and number == 0

        def residual(role: str) -> Residual:
            name = f"{depth.stack}.layers.{number}.{role}"
            key = _CLASS_KEYS.get(role)
            if key and getattr(config, key):
                sublayer: nn.Module = OwnLayer(OwnClass(key, config), name, beta, runtime)
            else:
                sublayer = _SUBLAYERS[role](config, Projections(name, config, beta, runtime))
            wiring = Wiring(
                stream_norm=None if gentle and role == "attn" else rule.stream_norm,
                alpha=1.0 if gentle else alpha,
                dropout_site=1 + list(_SUBLAYERS).index(role),
            )
            return Residual(name, sublayer, wiring, config, runtime)

        self.attn = residual("attn")
        self.cross = residual("cross") if depth.has_cross_attention else None
        self.ffn = residual("ffn")

    def forward(self, x: Stream, context: Context) -> Stream:
        x = self.attn(x, context)
        if self.cross is not None:
            x = self.cross(x, context)
        return self.ffn(x, context)

    def without_branches(self, x: Tensor) -> Tensor:
        """The stream after only this layer's skip connections and their norms."""
        for residual in (self.attn, self.cross, self.ffn):
            x = x if residual is None else residual.without_branch(x)
        return x


class Entry(ShardedModule):
    """From embedded tokens to the first layer's input."""

    positions: Tensor | None

    def __init__(self, depth: Depth, spec: ModelSpec) -> None:
        super().__init__()
        config, shape = spec.config, (spec.context, spec.config.hidden)
        self.gradient_factor = config.embedding_gradient
        if config.positions == "learned":
            table = Shard.whole(f"{depth.stack}.positions.weight", shape, std=config.embedding_std)
            self.declare("positions", shape, ParameterGroup(decay=True), table)
        else:
            self.positions = None
        self.norm = Norm(f"{depth.stack}.embed_norm", config) if config.has_embed_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = scale_gradient(x, self.gradient_factor)
        if self.positions is not None:
            x = x + F.embedding(context.positions, self.positions)
        if self.norm is not None:
            x = self.norm(x)
        dropout = context.dropout(_EMBEDDING_DROPOUT_SITE)
        return x if dropout is None else ops.apply_dropout(x, dropout)


class StackPart(nn.Module):
    """The stack's entry comes with its first layer, and its final norm with its last."""

    def __init__(self, depth: Depth, layers: range, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        config, self.stack, self.numbers, self.runtime = spec.config, depth.stack, layers, runtime
        self.watcher: LayerWatcher | None = None
        self.entry = Entry(depth, spec) if layers.start == 0 else None
        self.layers = nn.ModuleDict({str(number): Block(number, depth, spec, runtime) for number in layers})
        closes = layers.stop == depth.layers and config.rule.final_norm
        self.final_norm = Norm(f"{depth.stack}.final_norm", config) if closes else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        stream = Stream(x if self.entry is None else self.entry(x, context))
        for number, block in zip(self.numbers, self.layers.values(), strict=True):
            if self.watcher is not None and (action := self.watcher.entering(self.stack, number)):
                stream = after_backward(stream, action)
            stream = run_layer(block, number, stream, context, self.runtime)
        return stream.exact if self.final_norm is None else self.final_norm(stream.exact)
