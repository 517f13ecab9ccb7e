"""Multipliers of the learning rate, eps and weight decay, from depth and width. docs/scaling.md derives them.

A group is a layer's tensor without the layer's number and `.weight`, such as "attn.q" or "ffn.up.bias".
A tensor that no group names falls under "branches", or "branch_vectors" if it is no matrix.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megadeep.rules import Rule

Recipe = Literal["derived", "none"]

_MUON_FULL_RATE_SUBLAYERS = 8
# The derivation gives powers of the depth. These constants are measured: a branch's last matrix is what
# drowns a normalised stream in one vector for all tokens, and `up` must leave the activation's linear range.
_ADAMW_SHARES = {"attn.out": 1 / 8, "cross.out": 1 / 8, "ffn.down": 1 / 8, "ffn.up": 2.0, "branches": 1 / 2}


class Multipliers(NamedTuple):
    lr: float = 1.0
    eps: float = 1.0
    decay: float = 1.0

    def times(self, other: "Multipliers") -> "Multipliers":
        return Multipliers(self.lr * other.lr, self.eps * other.eps, self.decay * other.decay)


@dataclass(frozen=True)
class Stack:
    """What the multipliers of a stack follow from."""

    rule: Rule
    sublayers: int  # over all pipeline stages
    alpha: float
    beta: float
    gain: Callable[[str], float]  # of a role's initial weights
    gated: bool = False
    qk_norm: bool = False
    cross_attention: bool = False

    @property
    def skip(self) -> float:
        """The size of what a branch is added to. Pre-LN's stream grows to that of all branches together."""
        return self.alpha if self.rule.stream_norm else max(1.0, math.sqrt(self.sublayers) * self.beta**2)

    @property
    def reads(self) -> float:
        """The size of a branch's input."""
        return self.alpha if self.rule.stream_norm == "skip" else 1.0


def by_depth(stack: Stack, recipe: Recipe, muon: bool) -> dict[str, Multipliers]:
    """For each group of a stack."""
    if recipe == "derived":
        return _derived(stack, muon)
    return {"stream_norms": Multipliers(), "branches": Multipliers()}


def by_width(ratio: float, muon: bool) -> Multipliers:
    """For a matrix with `ratio` times the inputs that the learning rate was tuned with.

    An AdamW update's spectral norm grows as the width, and a Muon update's as its root.
    """
    return with_same_decay(ratio ** (-0.5 if muon else -1), eps=1 / ratio)


def with_same_decay(lr: float, eps: float = 1.0) -> Multipliers:
    """A step shrinks weights by lr × decay, so all of them forget over the same number of steps."""
    return Multipliers(lr, eps, 1 / lr)


def _derived(stack: Stack, muon: bool) -> dict[str, Multipliers]:
    budget = _MUON_FULL_RATE_SUBLAYERS if muon else 1
    shares, sensitivities = _ADAMW_SHARES if stack.rule.stream_norm else {}, _sensitivities(stack)
    # AdamW's updates of all sublayers point the same way, so each may make 1/S of the change.
    rates = {
        group: min(1.0, budget * shares.get(group, 1.0) / (stack.sublayers * sensitivity))
        for group, sensitivity in sensitivities.items()
    }
    if muon:
        rates |= _muon_rates(stack)
    return {group: with_same_decay(rates[group], eps=s) for group, s in sensitivities.items()}


def _attentions(stack: Stack) -> dict[str, float]:
    """With the size of what keys and values are made from."""
    return {"attn": stack.reads} | ({"cross": 1.0} if stack.cross_attention else {})


def _sensitivities(stack: Stack) -> dict[str, float]:
    """How far a unit change of each group moves the stream, relative to the stream's size."""
    gain, reads = stack.gain, stack.reads
    moves = {"branches": reads * stack.beta, "branch_vectors": 1.0}

    def projection(group: str, input_size: float, onward: float) -> None:
        moves[group], moves[f"{group}.bias"] = input_size * onward, onward

    for name, source in _attentions(stack).items():
        q, k, v = reads * gain("q"), source * gain("k"), source * gain("v")
        output = v * gain("out")
        projection(f"{name}.q", reads, output / q if stack.qk_norm else output * k)
        projection(f"{name}.k", source, output / k if stack.qk_norm else output * q)
        projection(f"{name}.v", source, gain("out"))
        projection(f"{name}.out", v, 1.0)
        if stack.qk_norm:
            moves[f"{name}.q_norm"] = moves[f"{name}.k_norm"] = output
    up, gate = reads * gain("up"), reads * gain("gate") if stack.gated else 1.0
    projection("ffn.up", reads, gate * gain("down"))
    if stack.gated:
        projection("ffn.gate", reads, up * gain("down"))
    projection("ffn.down", up * gate, 1.0)
    if stack.rule.input_norm:
        moves["input_norms"] = stack.beta**2
    return {"stream_norms": 1.0} | {group: move / stack.skip for group, move in moves.items()}


def _muon_rates(stack: Stack) -> dict[str, float]:
    """Muon's updates outgrow the initial weights, and the sublayers' add up like a random walk."""
    shallow = _MUON_FULL_RATE_SUBLAYERS ** (1 / 8)

    def pair(source: float) -> float:
        """The rate of two matrices in a row, whose product is a branch."""
        return min(1.0, shallow * math.sqrt(stack.skip / (source * math.sqrt(stack.sublayers))))

    rates = {"branches": pair(stack.reads)}
    for name, source in _attentions(stack).items():
        rates |= {f"{name}.q": 1 / stack.reads, f"{name}.k": 1 / source}
        rates |= {f"{name}.v": pair(source), f"{name}.out": pair(source)}
    rates |= {f"ffn.{role}": pair(stack.reads) * stack.gain(role) / stack.beta for role in ("up", "down")}
    return rates | ({"ffn.gate": 1 / stack.reads} if stack.gated else {})
