"""The model's norms: over the stream's hidden dimension, or over each head of the queries and keys."""

from torch import Tensor

from megadeep import ops
from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.model.scaled_gradient import scale_gradient
from megadeep.ops.streams.formulas import normalize_each
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import ShardedModule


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
