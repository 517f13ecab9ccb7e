"""Multipliers of the learning rate, eps and weight decay, from depth and width. docs/scaling.md derives them.

They are given for groups of tensors. A group is a role in a sublayer, such as "attn.q" or "ffn.up.bias".
A tensor that has no group of its own falls under "branches", or under "branch_vectors" if it is no weight.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megadeep.rules import RuleSpec

Recipe = Literal["derived", "none"]

_MUON_FULL_RATE_SUBLAYERS = 8


class Multipliers(NamedTuple):
    lr: float = 1.0
    eps: float = 1.0
    decay: float = 1.0

    def times(self, other: "Multipliers") -> "Multipliers":
        return Multipliers(self.lr * other.lr, self.eps * other.eps, self.decay * other.decay)


class Influence(NamedTuple):
    """How a group of tensors acts on the residual stream. Each sublayer's description gives its own."""

    moves: float  # the change of the branch's output when the tensors change by 1
    adamw_share: float = 1.0  # a measured constant; the derivation gives only the powers of the depth
    muon_rate: float | None = None  # None: Muon does not train them
    batch_share: float = 1.0  # of the tokens that their gradient comes from


@dataclass(frozen=True)
class Stack:
    """What the multipliers of a stack follow from."""

    rule: RuleSpec
    sublayers: int  # over all pipeline stages
    alpha: float
    beta: float
    gain: Callable[[str], float]  # of a role's initial weights

    @property
    def skip(self) -> float:
        """The size of what a branch is added to. Pre-LN's stream grows to that of all branches together."""
        return self.alpha if self.rule.stream_norm else max(1.0, math.sqrt(self.sublayers) * self.beta**2)

    @property
    def reads(self) -> float:
        """The size of a branch's input."""
        return self.alpha if self.rule.stream_norm == "skip" else 1.0

    @property
    def any_matrix(self) -> Influence:
        """The influence of a branch's matrix whose role is not known."""
        return Influence(self.reads * self.beta, 1 / 2, self.muon_pair_rate(self.reads))

    def muon_pair_rate(self, source: float) -> float:
        """Muon's rate for two matrices in a row that read values of size `source`, and make a branch.

        Muon's updates outgrow the initial weights, and those of the sublayers add up like a random walk.
        """
        shallow = _MUON_FULL_RATE_SUBLAYERS ** (1 / 8)
        return min(1.0, shallow * math.sqrt(self.skip / (source * math.sqrt(self.sublayers))))


def projection(
    group: str, input_size: float, onward: float, muon_rate: float, adamw_share: float = 1.0
) -> dict[str, Influence]:
    """A matrix and its bias. `onward` is the factor between their output and the branch's."""
    return {group: Influence(input_size * onward, adamw_share, muon_rate), f"{group}.bias": Influence(onward)}


def by_depth(
    stack: Stack, influences: Mapping[str, Influence], recipe: Recipe, muon: bool
) -> dict[str, Multipliers]:
    """The multipliers of each group of a stack, from the `influences` of its sublayers."""
    if recipe == "none":
        return {"stream_norms": Multipliers(), "branches": Multipliers()}
    groups = {"stream_norms": Influence(stack.skip), "branches": stack.any_matrix}
    groups |= {"branch_vectors": Influence(1.0), **influences}
    if stack.rule.input_norm:
        groups["input_norms"] = Influence(stack.beta**2)
    return {group: _derived(stack, influence, muon) for group, influence in groups.items()}


def by_width(ratio: float, muon: bool) -> Multipliers:
    """The multipliers of a matrix with `ratio` times the inputs that the learning rate was tuned with.

    An AdamW update's spectral norm grows as the width, and a Muon update's as its root.
    """
    return with_same_decay(ratio ** (-0.5 if muon else -1), eps=1 / ratio)


def with_same_decay(lr: float, eps: float = 1.0) -> Multipliers:
    """Adjusts the weight decay so that lr × decay, by which a step shrinks weights, is the same for all."""
    return Multipliers(lr, eps, 1 / lr)


def _derived(stack: Stack, influence: Influence, muon: bool) -> Multipliers:
    sensitivity = influence.moves / stack.skip
    for_noise = math.sqrt(influence.batch_share)  # The best rate follows the root of the batch's size.
    if muon and influence.muon_rate is not None:
        return with_same_decay(for_noise * influence.muon_rate, eps=sensitivity)
    # AdamW's updates of all sublayers point the same way, so each may make 1/S of the change.
    budget, share = _MUON_FULL_RATE_SUBLAYERS if muon else 1, influence.adamw_share
    rate = budget * (share if stack.rule.stream_norm else 1.0) / (stack.sublayers * sensitivity)
    return with_same_decay(for_noise * min(1.0, rate), eps=sensitivity)
