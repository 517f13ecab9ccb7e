"""The model's norms: over the stream's hidden dimension, or over the heads of the queries and keys."""

from torch import Tensor

from megadeep import ops
from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.model.scaled_gradient import scale_gradient
from megadeep.ops.norm import widen
from megadeep.ops.streams.formulas import normalize_each
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import Shard, ShardedModule


class Norm(ShardedModule):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, tensors: list[TensorSpec], config: ModelConfig) -> None:
        """`tensors` are the gain and, if there is one, the bias."""
        super().__init__()
        self.kind, self.eps = config.norm, config.eps
        self.declare_whole("weight", tensors[0])
        self.declare_whole("bias", tensors[1] if tensors[1:] else None)

    def forward(self, x: Tensor) -> Tensor:
        return ops.plain_norm(x, self.weight, self.bias, self.eps, self.kind)


class StreamsNorm(Norm):
    """A norm on each stream of [tokens, streams × hidden]. Every stream has its own weight."""

    def __init__(self, tensors: list[TensorSpec], config: ModelConfig) -> None:
        super().__init__(tensors, config)
        self.hidden = config.hidden

    def forward(self, x: Tensor) -> Tensor:
        streams, is_rms = x.unflatten(1, (-1, self.hidden)), self.kind == "rmsnorm"
        return normalize_each(streams, self.weight, self.bias, self.eps, is_rms).flatten(1)


class HeadNorm(Norm):
    """QK-norm: a norm on each head of [tokens, this rank's heads × head width]. The heads share a weight."""

    def __init__(self, tensors: list[TensorSpec], config: ModelConfig, group: TensorGroup) -> None:
        super().__init__(tensors, config)
        # Each tensor rank sees only its own heads, so the gradient is the sum over the ranks. The optimizer
        # sums a replicated parameter's gradients under sequence parallelism, and otherwise averages them.
        self.gradient_factor = 1 if group.sequence else group.size

    def forward(self, x: Tensor) -> Tensor:
        weight = scale_gradient(self.weight, self.gradient_factor)
        bias = None if self.bias is None else scale_gradient(self.bias, self.gradient_factor)
        return ops.plain_norm(x.unflatten(1, (-1, len(weight))), weight, bias, self.eps, self.kind).flatten(1)


class AllHeadsNorm(ShardedModule):
    """QK-norm over all of a token's heads together. A tensor rank holds the weights of its own heads."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, tensors: list[TensorSpec], config: ModelConfig, group: TensorGroup) -> None:
        super().__init__()
        self.kind, self.eps, self.width = config.norm, config.eps, tensors[0].numel
        self.group = group.with_all_rows  # Attention sees all tokens, also under sequence parallelism.
        for attribute, tensor in zip(("weight", "bias"), tensors, strict=False):
            shard = Shard.of(tensor, group.rank, group.size)
            self.declare(attribute, (len(shard.span),), shard)
        if not tensors[1:]:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return ops.plain_norm(x, self.weight, self.bias, self.eps, self.kind)
        wide = widen(x)
        if self.kind == "layernorm":
            wide = wide - self._mean(wide)
        scaled = wide * (self._mean(wide.square()) + self.eps).rsqrt() * self.weight
        return (scaled if self.bias is None else scaled + self.bias).to(x.dtype)

    def _mean(self, values: Tensor) -> Tensor:
        """The mean over all ranks' heads. Every rank's heads read it, so its gradient is summed too."""
        return self.group.fan_out(self.group.sum(values.sum(dim=1, keepdim=True))) / self.width
