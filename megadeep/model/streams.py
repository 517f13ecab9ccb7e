"""A sublayer's connection to several residual streams, [tokens, streams, hidden]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megadeep.description.streams import StreamsConnectionSpec
from megadeep.description.tensors import TensorSpec
from megadeep.model.context import Context
from megadeep.model.norms import Norm
from megadeep.model.residual import Residual, Stream
from megadeep.model.rule import Rule
from megadeep.model.sublayers import Pieces
from megadeep.ops.streams.formulas import Mixing, StreamSettings, Write, mix_streams
from megadeep.parallel.shard import ShardedModule


class Shares(ShardedModule):
    """A learned number for each stream."""

    weight: Tensor

    def __init__(self, tensor: TensorSpec) -> None:
        super().__init__()
        self.declare_whole("weight", tensor)

    def mixing(self, norm: Norm | None) -> Mixing:
        return (
            Mixing(self.weight, None, None) if norm is None else Mixing(self.weight, norm.weight, norm.bias)
        )


class StreamsRule(Rule):
    """`deepnorm` or `pre-ln` over several streams."""

    def __init__(self, connection: StreamsConnectionSpec, make: Pieces) -> None:
        super().__init__()
        config, site = make.config, connection.site
        self.stream_norm, self.input_norm = site.rule.stream_norm, site.rule.input_norm
        self.alpha, self.beta, self.is_averaged = site.alpha, site.beta, config.feeds_decoder(site.depth)
        self.shape = config.streams, config.hidden
        self.settings = StreamSettings(config.norm == "rmsnorm", site.alpha, config.eps, make.runtime.dtype)
        self.read, self.write = (Shares(*make.of(role)) for role in ("read", "write"))
        self.branch_norm, self.norm = make.norm("input_norm"), make.norm("stream_norm")

    def reading(self) -> Mixing:
        return self.read.mixing(self.branch_norm)

    def writing(self) -> Mixing:
        return self.write.mixing(self.norm)

    def forward(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        mixed = mix_streams(x, None, self.reading(), self.settings).read
        assert mixed is not None
        return mix_streams(x, Write(self.writing(), branch(mixed)), None, self.settings).streams

    def expand(self, embeddings: Tensor) -> Tensor:
        return embeddings.unflatten(-1, self.shape)

    def collapse(self, stream: Tensor) -> Tensor:
        """The head reads all streams side by side, and cross-attention reads their mean."""
        return stream.mean(dim=-2) if self.is_averaged else stream.flatten(-2)


class StreamsResidual(Residual):
    """The fast path of a `StreamsRule`: one kernel writes this sublayer's output and reads for the next."""

    rule: StreamsRule

    def __init__(self, sublayer: nn.Module, rule: StreamsRule, dropout_site: int, make: Pieces) -> None:
        super().__init__(sublayer, rule, dropout_site, make.runtime)
        self.followers: list[StreamsRule] = []  # the layer's next rule, in a list so that it is no child

    def forward(self, x: Stream, context: Context) -> Stream:
        rule, mix = self.rule, self.runtime.backend.mix_streams
        streams, mixed, trail = x
        if mixed is None:
            streams, mixed, trail = mix(streams, None, rule.reading(), rule.settings, None)
        assert mixed is not None
        branch, bias = self.sublayer(self.runtime.for_gemms(mixed), context)
        if context.recorder is not None:
            with torch.no_grad():
                update = (branch if bias is None else branch + bias) * rule.write.weight.norm()
                context.recorder.sublayer(update, rule.alpha * streams)
        written = Write(rule.writing(), branch, bias, context.dropout(self.dropout_site))
        next_read = self.followers[0].reading() if self.followers else None
        streams, mixed, trail = mix(streams, written, next_read, rule.settings, trail)
        return Stream(streams) if mixed is None else Stream(streams, mixed, trail)
