"""The record of one whole tensor: its shape, its role, how tensor ranks split it, and how it starts."""

import math
from typing import Literal, NamedTuple

from megadeep.config.model import ModelConfig
from megadeep.config.zero import Zero
from megadeep.rules import StackName

# An array is a user's weight of more than two dimensions, such as a convolution's. A gain is a norm's weight.
Kind = Literal["matrix", "array", "gain", "bias", "vector"]
Split = Literal["rows", "columns"]


class Turn(NamedTuple):
    """Sublayers take turns at a vector's elements: the stack's n-th has element n, modulo the length."""

    position: int  # among the sublayers of its layer
    sublayers: int  # in a layer

    def number(self, layer: int) -> int:
        return layer * self.sublayers + self.position


class TensorSpec(NamedTuple):
    """A sublayer describes its tensors by names within a layer; `ModelSpec` gives them their whole names."""

    name: str
    shape: tuple[int, ...]  # as it is stored: a user's tensor is flat unless it has one or two dimensions
    role: str = ""  # such as "q", "down", "stream_norm" or "tokens"; a projection's bias shares it
    kind: Kind = "vector"
    split: Split | None = None  # None: every tensor rank holds all of it
    mean: float = 0.0  # of the initial values
    std: float = 0.0
    decays: bool = False
    low_precision: bool = False  # Only GEMMs read it, so it takes their dtype.
    trains: bool = True
    stack: StackName | None = None  # None: the token embedding or the head
    layer: int | None = None  # counted over all pipeline stages; None: in no layer
    sublayer: str | None = None  # "attn", "cross" or "ffn"
    local_name: str = ""  # within its layer or its stack, such as "attn.q.weight"
    one_hot: Turn | None = None  # If set, that element starts at 1, and the others at 0.
    expert: int | None = None  # the routed expert that it belongs to
    use: float = 1.0  # the share of the tokens that pass through it, if the experts' loads are even

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_frozen(self) -> bool:
        """A router's balance has no gradient either, but it learns in its own way."""
        return not self.trains and self.role != "balance"

    @property
    def group(self) -> str:
        """Its role with its place in a layer, such as "attn.q" or "ffn.experts.up"."""
        return ".".join(filter(None, (self.sublayer, "experts" * (self.expert is not None), self.role)))

    @property
    def is_layer_matrix(self) -> bool:
        """Muon trains these."""
        return self.kind == "matrix" and self.layer is not None

    @property
    def can_be_pooled(self) -> bool:
        """Whether ZeRO stages 2 and 3 divide it. A router is small, and no schedule defers its gradient."""
        return self.is_layer_matrix and self.role != "router"

    def is_pooled(self, zero: Zero, replicas: int) -> bool:
        """Whether its gradient, or under stage 3 its weights, take a place in a pool."""
        return self.can_be_pooled and zero.pools_gradients(replicas) and (self.trains or zero.stage == 3)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape with the split axis first."""
        return self.shape[::-1] if self.split == "columns" else self.shape

    def span(self, rank: int, size: int) -> range:
        """The elements, in stored order, that one of `size` tensor ranks holds."""
        if self.split is None:
            return range(self.numel)
        count, *others = self.stored_shape
        width = math.prod(others)
        return range(count * rank // size * width, count * (rank + 1) // size * width)


def norm_tensors(
    name: str, role: str, config: ModelConfig, width: int | None = None
) -> tuple[TensorSpec, ...]:
    """A norm's gain and, if it has one, its bias."""
    shape = (width or config.hidden,)
    gain = TensorSpec(f"{name}.weight", shape, role, "gain", mean=1.0)
    return (gain, TensorSpec(f"{name}.bias", shape, role, "bias")) if config.norm_bias else (gain,)


def padded_rows(count: int) -> int:
    """A token table is padded with zero rows, as tensor cores are several times slower on odd sizes."""
    return count + -count % 64
