"""The parts that a layer's description is made of: a branch, and the residual connection around it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import ClassVar, Literal, NamedTuple

from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Passes, Workload
from megadeep.multipliers import Influence, Stack
from megadeep.rules import RULES, Depth, RuleSpec

InputSource = Literal["shared", "affine", "cast"]


class Flops(NamedTuple):
    """The floating-point operations of a forward pass, in GEMMs and attention."""

    per_token: int = 0
    per_score: int = 0  # for each pair of a token and a token of its own sequence
    per_source_token: int = 0  # for each token of the encoder's output
    per_source_score: int = 0  # for each pair of a token and one of those

    def plus(self, other: "Flops") -> "Flops":
        return Flops(*map(sum, zip(self, other, strict=True)))

    def total(self, tokens: int, scores: int, sources: int, source_scores: int, causal: bool) -> int:
        """Adds up the FLOPs of a batch. A causal mask halves a sequence's attention scores."""
        own = self.per_token * tokens + self.per_score * scores // (2 if causal else 1)
        return own + self.per_source_token * sources + self.per_source_score * source_scores


def scores_in(length: int, window: int | None) -> int:
    """The pairs of a sequence's tokens that lie within a window. A causal mask keeps half of them."""
    return length**2 - max(0, length - (window or length)) ** 2


@dataclass(frozen=True)
class Site:
    """What the sublayers of one stack are built from."""

    config: ModelConfig
    depth: Depth
    rule: RuleSpec
    alpha: float
    beta: float

    def gain(self, role: str) -> float:
        """The factor on the Xavier-normal initial weights of a projection, such as `q` or `up`."""
        return self.rule.gain(role, self.beta, self.config.beta_placement)

    @property
    def stack(self) -> Stack:
        return Stack(self.rule, self.depth.sublayers, self.alpha, self.beta, self.gain)

    def input_source(self, load: Workload) -> InputSource | None:
        """Where a built-in branch's backward pass gets its input from, if the branch does not save it.

        "shared": the norm before it saves that very tensor. "affine": it follows from that norm's normalised
        rows. "cast": it is the stream that the skip rule's norm saves, rounded.
        """
        is_fused = load.native and self.config.residual in RULES and self.config.streams == 1
        if not (load.selective and is_fused and self.rule.stream_norm) or self.rule.input_norm:
            return None
        if self.rule.stream_norm == "skip":
            return "cast" if load.bf16 else None
        return "affine" if self.config.norm_bias else "shared"

    def casts_in_norm(self, load: Workload) -> tuple[bool, bool]:
        """Whether the fused op casts a built-in branch's input to FP8, and whether its output's gradient."""
        is_fused = load.native and self.config.residual in RULES and self.config.streams == 1
        casts = load.fp8 and is_fused and bool(self.rule.stream_norm) and not load.splits_tokens
        return casts and not self.rule.input_norm, casts

    def from_stream(self, sublayer: str, role: str, outputs: int) -> tuple[TensorSpec, ...]:
        """A column-parallel projection: each tensor rank computes a share of its outputs."""
        name, inputs = f"{sublayer}.{role}", self.config.hidden
        weight = self._weight(name, role, outputs, inputs, self.config.init_std)._replace(split="rows")
        bias = TensorSpec(f"{name}.bias", (outputs,), role, "bias", "rows", low_precision=True)
        return (weight, bias) if self.config.bias else (weight,)

    def to_stream(self, sublayer: str, role: str, inputs: int) -> tuple[TensorSpec, ...]:
        """A row-parallel projection: each tensor rank reads a share of its inputs."""
        name, outputs, std = f"{sublayer}.{role}", self.config.hidden, self.config.init_std
        scaled = std and std / math.sqrt(2 * self.depth.layers)  # as in GPT-2 and Megatron-LM
        weight = self._weight(name, role, outputs, inputs, scaled)._replace(split="columns")
        return (
            (weight, TensorSpec(f"{name}.bias", (outputs,), role, "bias")) if self.config.bias else (weight,)
        )

    def _weight(self, name: str, role: str, outputs: int, inputs: int, std: float | None) -> TensorSpec:
        std = std or self.gain(role) * math.sqrt(2 / (inputs + outputs))
        shape = outputs, inputs
        return TensorSpec(f"{name}.weight", shape, role, "matrix", std=std, decays=True, low_precision=True)


@dataclass(frozen=True, eq=False)
class PartSpec(ABC):
    """A branch F, such as an attention, or the residual connection around one.

    A subclass says all that the rest of megadeep knows of its kind: its tensors, and what its passes cost.
    """

    name: str  # of the sublayer: "attn", "cross" or "ffn"
    site: Site

    compiles: ClassVar[bool] = True  # If not, `train.compile` leaves out its whole layer.
    takes_fp8: ClassVar[bool] = False  # Under `train.precision=fp8`, its GEMMs are in FP8.

    @cached_property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return self.describe_tensors()

    @abstractmethod
    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        """Returns this part's tensors, under their names within a layer, such as `attn.q.weight`."""

    def with_roles(self, *roles: str) -> list[TensorSpec]:
        return [tensor for tensor in self.tensors if tensor.role in roles]

    def flops(self) -> Flops:
        return Flops()

    @abstractmethod
    def passes(self, load: Workload) -> Passes:
        """The kernels and collectives of one rank's forward and backward pass over a micro-batch."""

    @abstractmethod
    def saved(self, load: Workload) -> int:
        """The bytes that a rank keeps from the forward pass for the backward pass, with a branch's input."""

    def deferred(self, load: Workload) -> int:
        """The bytes that a rank keeps from the backward pass, while its weights' gradients are put off."""
        return 0

    def temporaries(self, load: Workload) -> int:
        """The bytes that a pass holds for a moment, for its exchanges with other context ranks."""
        return 0

    def reads_tokens(self, load: Workload) -> bool:
        """Whether the host needs a micro-batch's tokens, and so waits for the GPU before a stage's pass."""
        return False

    def influences(self) -> dict[str, Influence]:
        """Returns the `Influence` of each group of tensors that has its own multipliers, such as "attn.q"."""
        return {}


@dataclass(frozen=True, eq=False)
class ConnectionSpec(PartSpec, ABC):
    """How a sublayer reads the residual stream, and how its branch joins that."""

    @property
    def branch_calls(self) -> int:
        """How often a pass runs the branch."""
        return 1


class SublayerSpec(NamedTuple):
    branch: PartSpec
    connection: ConnectionSpec


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Layers that are alike share one of these, so it can be a key of a cache."""

    depth: Depth
    sublayers: tuple[SublayerSpec, ...]

    @property
    def parts(self) -> list[PartSpec]:
        return [part for sublayer in self.sublayers for part in sublayer]

    @property
    def compiles(self) -> bool:
        return all(part.compiles for part in self.parts)

    @property
    def window(self) -> int | None:
        """That of its built-in self-attention. A user's attention gets a mask, and saves nothing by it."""
        return getattr(self.sublayers[0].branch, "window", None)

    @cached_property
    def calls(self) -> list[PartSpec]:
        """The parts, each as often as a pass runs it."""
        return [
            part for branch, around in self.sublayers for part in (*[branch] * around.branch_calls, around)
        ]

    @cached_property
    def flops(self) -> Flops:
        return reduce(Flops.plus, (part.flops() for part in self.calls))

    def passes(self, load: Workload) -> Passes:
        return sum((part.passes(load) for part in self.calls), Passes())

    def saved(self, load: Workload) -> int:
        return sum(part.saved(load) for part in self.calls)

    def deferred(self, load: Workload) -> int:
        return sum(part.deferred(load) for part in self.calls)

    def temporaries(self, load: Workload) -> int:
        return max(part.temporaries(load) for part in self.parts)

    def flops_per_token(self, length: int) -> int:
        """Returns the layer's forward FLOPs for each token, in sequences or documents of this length."""
        scores = scores_in(length, self.window) // length
        return self.flops.total(1, scores, 1, length, self.depth.stack == "decoder")
