"""The residual rules, one row of data each. docs/rules.md gives their equations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Arch = Literal["decoder", "encoder", "encoder-decoder"]
BetaPlacement = Literal["published", "output"]
StackName = Literal["encoder", "decoder"]
StreamNorm = Literal["sum", "skip"]

DEFAULT_EPS = 1e-5  # of the norms
CONSTANTS_RANGE = 1e-6, 1e6  # of a user's α and β, whose powers must fit fp32


class Constants(NamedTuple):
    alpha: float
    beta: float


@dataclass(frozen=True)
class Depth:
    """A stack's size, counted over all pipeline stages."""

    stack: StackName
    layers: int
    other_layers: int = 0  # of the other stack of an encoder-decoder

    @property
    def has_cross_attention(self) -> bool:
        return self.stack == "decoder" and self.other_layers > 0

    @property
    def sublayers(self) -> int:
        return self.layers * (3 if self.has_cross_attention else 2)


@dataclass(frozen=True)
class RuleSpec:
    """What the rest of the model must know of a residual rule."""

    constants: Callable[[Depth], Constants]
    stream_norm: StreamNorm | None  # "sum": N(α·x + F); "skip": α·N(x) + F; None: x + F
    input_norm: bool = False  # F reads N(x) instead of x
    scaled_by_beta: tuple[str, ...] = ()
    eps: float = DEFAULT_EPS
    gentle_first_layer: bool = False  # α is 1 in the first layer, whose attention has no stream norm

    @property
    def final_norm(self) -> bool:
        return self.stream_norm != "sum"

    def gain(self, role: str, beta: float, placement: BetaPlacement = "published") -> float:
        """The factor on a projection's initial weights. `role` is `q`, `up` and so on."""
        if placement == "output" and role in ("up", "gate", "down"):
            # The activation reads values near 1, and the branch has attention's size: β from v, β from out.
            return beta**2 if role == "down" else 1.0
        return beta if role in self.scaled_by_beta else 1.0


def _single_stack(layers: int) -> Constants:
    return Constants((2 * layers) ** 0.25, (8 * layers) ** -0.25)


def _deepnorm(depth: Depth) -> Constants:
    if not depth.other_layers:
        return _single_stack(depth.layers)
    if depth.stack == "decoder":
        return Constants((3 * depth.layers) ** 0.25, (12 * depth.layers) ** -0.25)
    scale = (depth.layers**4 * depth.other_layers) ** (1 / 16)
    return Constants(0.81 * scale, 0.87 / scale)


def _deepnorm_skip(depth: Depth) -> Constants:
    if not depth.other_layers:
        return _single_stack(depth.layers)
    return Constants((8 * depth.layers) ** 0.25, (8 * depth.layers) ** -0.25)


def _unscaled(depth: Depth) -> Constants:
    return Constants(1.0, 1.0)


def _keel(depth: Depth) -> Constants:
    return Constants(float(depth.sublayers), 1.0)


VALUE_PATH = ("v", "out", "up", "gate", "down")

RULES: dict[str, RuleSpec] = {
    "deepnorm": RuleSpec(_deepnorm, "sum", scaled_by_beta=VALUE_PATH),
    "deepnorm-skip": RuleSpec(_deepnorm_skip, "skip", scaled_by_beta=("q", "k", *VALUE_PATH), eps=1e-6),
    # These rules' own β is 1. They name the weights that `model.beta` would scale.
    "post-ln": RuleSpec(_unscaled, "sum", scaled_by_beta=VALUE_PATH),
    "pre-ln": RuleSpec(_unscaled, None, input_norm=True, scaled_by_beta=VALUE_PATH),
    "keel": RuleSpec(_keel, "sum", input_norm=True, scaled_by_beta=VALUE_PATH, gentle_first_layer=True),
}


def find_rule(name: str) -> RuleSpec:
    if name not in RULES:
        raise ValueError(f"rule={name!r} is not one of {', '.join(RULES)}")
    return RULES[name]


def stack_depths(arch: str, layers: int, encoder_layers: int = 0) -> list[Depth]:
    """The stacks of a model, in the order in which they run."""
    if arch not in get_args(Arch):
        raise ValueError(f"arch={arch!r} is not one of {', '.join(get_args(Arch))}")
    if layers < 1:
        raise ValueError(f"layers={layers} must be at least 1")
    if arch == "encoder-decoder":
        if encoder_layers < 1:
            raise ValueError(f"encoder_layers={encoder_layers} must be at least 1 in an encoder-decoder")
        return [Depth("encoder", encoder_layers, layers), Depth("decoder", layers, encoder_layers)]
    if encoder_layers:
        raise ValueError(f"encoder_layers={encoder_layers} needs arch=encoder-decoder; one stack uses layers")
    return [Depth("encoder" if arch == "encoder" else "decoder", layers)]


def deepnorm_constants(
    arch: str = "decoder", layers: int = 0, encoder_layers: int = 0, rule: str = "deepnorm"
) -> dict[str, Constants]:
    """Returns DeepNorm's constants for a model of this depth, as a dict from stack to `(alpha, beta)`.

    The stacks are "encoder" and "decoder". α weights the skip connection, and β scales the initial weights.
    `arch`, `layers` and `encoder_layers` are as in the `model` section, and `rule` is a built-in value of
    `model.residual`. So `layers` counts the only stack, or an encoder-decoder's decoder, over all pipeline
    stages.
    """
    constants = find_rule(rule).constants
    return {depth.stack: constants(depth) for depth in stack_depths(arch, layers, encoder_layers)}
