"""A run of one stack's layers. Each is built from its global number and the global depth."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megadeep import ops
from megadeep.description.attention import CrossAttentionSpec, SelfAttentionSpec
from megadeep.description.experts import MixtureSpec
from megadeep.description.feed_forward import RECOMPUTES_UP_EVERY, FeedForwardSpec
from megadeep.description.residual import NormConnectionSpec
from megadeep.description.streams import StreamsConnectionSpec
from megadeep.description.sublayer import PartSpec
from megadeep.description.traced import TracedBranchSpec, TracedConnectionSpec
from megadeep.model.context import Context
from megadeep.model.experts.mixture import Mixture
from megadeep.model.own.modules import OwnLayer, OwnRule
from megadeep.model.passes import run_layer
from megadeep.model.residual import FusedResidual, NormRule, Residual, Stream
from megadeep.model.rule import Rule
from megadeep.model.runtime import Runtime
from megadeep.model.scaled_gradient import scale_gradient
from megadeep.model.spec import ModelSpec
from megadeep.model.streams import StreamsResidual, StreamsRule
from megadeep.model.sublayers import CrossAttention, FeedForward, Pieces, SelfAttention
from megadeep.model.watcher import LayerWatcher, after_backward
from megadeep.parallel.shard import ShardedModule
from megadeep.rules import Depth

_EMBEDDING_DROPOUT_SITE = 0
_DROPOUT_SITES = {"attn": 1, "cross": 2, "ffn": 3}

# The module for each kind of branch in the description.
_BRANCHES: dict[type, Callable[[Pieces], nn.Module]] = {
    SelfAttentionSpec: SelfAttention,
    CrossAttentionSpec: CrossAttention,
    FeedForwardSpec: FeedForward,
    MixtureSpec: Mixture,
}


class Block(nn.ModuleDict):
    """One layer, built from its description. It holds its sublayers by name, in the order that they run."""

    def __init__(self, number: int, depth: Depth, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        sublayers = spec.layer(depth, number).sublayers
        self.compiles = runtime.compile and spec.layer(depth, number).compiles
        self.window = spec.config.window_of(depth.stack, number)
        if self.compiles and runtime.selective:  # The compiler chooses what to save.
            runtime = replace(runtime, selective=False)
        recomputes_up = runtime.selective and number % RECOMPUTES_UP_EVERY == 0

        def pieces(part: PartSpec) -> Pieces:
            tensors = spec.placed(part.tensors, depth, number, part.name)
            return Pieces(tensors, spec.config, runtime, recomputes_up)

        for index, (branch, connection) in enumerate(sublayers, start=number * len(sublayers)):
            if isinstance(branch, TracedBranchSpec):
                module: nn.Module = OwnLayer(branch, number, spec, runtime)
            else:
                module = _BRANCHES[type(branch)](pieces(branch))
            site = _DROPOUT_SITES[branch.name]
            if isinstance(connection, TracedConnectionSpec):
                rule = OwnRule(connection, number, index, spec, runtime)
                self[branch.name] = Residual(module, rule, site, runtime)
            elif isinstance(connection, StreamsConnectionSpec):
                make = pieces(connection)
                self[branch.name] = StreamsResidual(module, StreamsRule(connection, make), site, make)
            else:
                assert isinstance(connection, NormConnectionSpec)
                make = pieces(connection)
                fp8 = branch.takes_fp8, sublayers[(index + 1) % len(sublayers)].branch.takes_fp8
                self[branch.name] = FusedResidual(module, NormRule(connection, make), site, make, fp8)
        for earlier, later in pairwise(self.values()):
            if isinstance(earlier, StreamsResidual) and isinstance(later, StreamsResidual):
                earlier.followers.append(later.rule)

    @property
    def rules(self) -> list[Rule]:
        return [cast(Residual, sublayer).rule for sublayer in self.values()]

    def forward(self, x: Stream, context: Context) -> Stream:
        for sublayer in self.values():
            x = sublayer(x, context)
        return x

    def without_branches(self, x: Tensor) -> Tensor:
        """The stream after only this layer's skip connections and their norms."""
        for rule in self.rules:
            x = rule(x, torch.zeros_like)
        return x


class Entry(ShardedModule):
    """Turns embedded tokens into the first layer's input: adds positions, and applies norm and dropout."""

    positions: Tensor | None

    def __init__(self, depth: Depth, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        tensors, self.gradient_factor = spec.entry_tensors(depth), spec.config.embedding_gradient
        self.declare_whole("positions", next((each for each in tensors if each.role == "positions"), None))
        self.norm = Pieces(tensors, spec.config, runtime).norm("embed_norm")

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
        self.stack, self.numbers, self.runtime = depth.stack, layers, runtime
        self.hidden, config = spec.config.hidden, spec.config
        # The shapes of a token's values, as they enter and as they leave.
        self.entering = (config.stream_width,) if layers.start == 0 else spec.stream_shape
        self.leaving = (config.output_width(depth),) if layers.stop == depth.layers else spec.stream_shape
        self.watcher: LayerWatcher | None = None
        self.entry = Entry(depth, spec, runtime) if layers.start == 0 else None
        blocks = [Block(number, depth, spec, runtime) for number in layers]
        self.layers = nn.ModuleDict(dict(zip(map(str, layers), blocks, strict=True)))
        self.expand = blocks[0].rules[0].expand
        self.collapse = blocks[-1].rules[-1].collapse if layers.stop == depth.layers else None
        closing = spec.exit_tensors(depth) if layers.stop == depth.layers else []
        self.final_norm = Pieces(closing, spec.config, runtime).norm("final_norm")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Whatever is wider than the hidden dimension enters and leaves as rows of it, several a token."""
        x = shaped_rows(x, self.entering)
        stream = Stream(x if self.entry is None else self.entry(x, context))
        for number, block in zip(self.numbers, self.layers.values(), strict=True):
            if self.watcher is not None and (action := self.watcher.entering(self.stack, number)):
                stream = after_backward(stream, action)
            if number == 0:  # `expand` may read this layer's parameters, so it comes after the watcher.
                stream = Stream(self.expand(stream.exact))
            stream = run_layer(block, number, stream, context, self.runtime)
        x = stream.exact if self.collapse is None else self.collapse(stream.exact).contiguous()
        if self.watcher is not None and (action := self.watcher.leaving(self.stack, self.numbers[-1])):
            x = after_backward(Stream(x), action).exact
        return shaped_rows(x if self.final_norm is None else self.final_norm(x), (self.hidden,))


def shaped_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape[1:] == shape else x.reshape(-1, *shape)
