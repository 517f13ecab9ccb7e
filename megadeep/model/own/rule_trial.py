"""Trying and tracing a user's residual rule before a run."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from megadeep.config.own_code import reporting
from megadeep.description.traced import RuleTrace, Trace
from megadeep.errors import UserError
from megadeep.model.own.checks import Checks, is_close
from megadeep.model.own.classes import OwnClass, give_constants
from megadeep.model.own.tracing import Tracer
from megadeep.model.rule import Rule
from megadeep.nn.projections import ROLES
from megadeep.rules import CONSTANTS_RANGE, Constants, Depth

_TOKENS = 6


class _RuleTrial(Checks):
    """One instance of a residual rule, on a few random tokens, with a stand-in for its sublayer."""

    def __init__(self, own: OwnClass, device: torch.device, index: int, constants: Constants) -> None:
        super().__init__(own, device, index)
        self.rule, self.calls = cast(Rule, self.module), 0
        give_constants(self.rule, constants)
        self.embeddings = self._tokens((own.config.hidden,))
        self.results: list[Tensor] = []
        self.perturb(0.3)

    def expand(self) -> tuple[int, ...]:
        """Returns the shape of a token's stream."""
        stream, hidden = (
            self._token_by_token("expand", self.rule.expand, self.embeddings),
            self.own.config.hidden,
        )
        if not stream[0].numel() or stream[0].numel() % hidden:
            self.refuse(
                f"expands a token to {list(stream.shape[1:])}, which is no multiple of model.hidden={hidden}"
            )
        return tuple(stream.shape[1:])

    def collapse(self, shape: tuple[int, ...]) -> None:
        out = self._token_by_token("collapse", self.rule.collapse, self._tokens(shape))
        if out.shape != self.embeddings.shape:
            self.refuse(
                f"must collapse its stream to {list(self.embeddings.shape)}, not to {list(out.shape)}"
            )

    def run(self, shape: tuple[int, ...]) -> Trace:
        x = self._tokens(shape)
        tracer = Tracer(self.rule, x, None)
        out, terms = self.checked_pass(self._forward, x, tracer)
        if terms:
            self.refuse(
                "calls add_loss, which needs whole sequences; call it in an attention or a feed-forward"
            )
        trace = replace(tracer.trace(), branch_calls=self.calls)
        self.check_repeat(self._forward, x, out.detach())
        self._token_by_token("forward", self._forward, x)
        return trace

    def _tokens(self, shape: tuple[int, ...]) -> Tensor:
        """Random ones, whose halves differ so much that no statistic of one half fits the other."""
        x = self.noise((_TOKENS, *shape))
        x[: _TOKENS // 2].mul_(3).add_(1)
        return x

    def _forward(self, x: Tensor) -> Any:
        def branch(read: Tensor) -> Tensor:
            if read.shape != (len(x), self.own.config.hidden):
                self.refuse(f"must give branch {[len(x), self.own.config.hidden]}, not {list(read.shape)}")
            self.calls += 1
            return -read

        return self.rule(x, branch)

    def _token_by_token(self, name: str, run: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        out, half = run(x.clone()), len(x) // 2
        if not isinstance(out, Tensor) or out.shape[:1] != x.shape[:1] or out.dtype != x.dtype:
            self.refuse(f"must return from {name} a float32 tensor with a row for each token")
        with torch.no_grad():
            if not is_close(torch.cat([run(x[:half].clone()), run(x[half:].clone())]), out):
                self.refuse(f"mixes tokens in {name}, so its result would depend on the layout")
        self.results.append(out)
        return out


@torch.inference_mode(False)
@torch.enable_grad()
def try_rule(own: OwnClass, device: torch.device) -> tuple[RuleTrace, list[str]]:
    """Tries the instance of every sublayer, as what a rule does may depend on its index."""
    config, kind = own.config, cast(type[Rule], own.imported())
    if kind.forward is Rule.forward:
        raise UserError(f"{own} must define forward(self, x, branch)")
    if kind.stream_norm not in ("sum", "skip", None) or not set(kind.scaled_by_beta) <= set(ROLES):
        raise UserError(
            f"{own} must have a stream_norm of 'sum', 'skip' or None, and a scaled_by_beta drawn from "
            f"{', '.join(ROLES)}"
        )
    constants = {depth.stack: _constants(own, kind, depth) for depth in config.stacks}
    alpha, beta = constants[config.stacks[-1].stack]
    lasts = {depth.sublayers - 1 for depth in config.stacks}
    shape: tuple[int, ...] = ()
    traces: list[tuple[int, Trace]] = []
    warnings: list[str] = []
    for index in range(max(lasts) + 1):
        trial = _RuleTrial(own, device, index, Constants(config.alpha or alpha, config.beta or beta))
        with reporting(f"{own} failed in its trial, with the index {index}"):
            shape = trial.expand() if index == 0 else shape
            trace = trial.run(shape)
            if index in lasts:
                trial.collapse(shape)
        traces += [] if traces and trace == traces[-1][1] else [(index, trace)]
        trial.warn_of_unreached(trial.unreached(*trial.results))
        warnings += trial.warnings
    multipliers = {depth.stack: _multipliers(own, kind, depth) for depth in config.stacks}
    traits = kind.stream_norm, bool(kind.input_norm), tuple(kind.scaled_by_beta)
    return RuleTrace(*traits, constants, multipliers, shape, tuple(traces)), warnings[:1]


def _constants(own: OwnClass, kind: type[Rule], depth: Depth) -> Constants:
    found, (least, most) = _declared(own, kind, "constants", depth), CONSTANTS_RANGE
    if not (
        isinstance(found, tuple | list) and len(found) == 2 and all(_within(x, least, most) for x in found)
    ):
        raise UserError(
            f"{own} must return α and β between {least:g} and {most:g} from constants, not {found}"
        )
    return Constants(*map(float, found))


def _multipliers(own: OwnClass, kind: type[Rule], depth: Depth) -> dict[str, float]:
    found = _declared(own, kind, "lr_multipliers", depth)
    if not (
        isinstance(found, dict) and all(_within(x, 0, math.inf) and 0 < x < math.inf for x in found.values())
    ):
        raise UserError(f"{own} must return positive numbers by group from lr_multipliers, not {found}")
    return {str(group): float(value) for group, value in found.items()}


def _declared(own: OwnClass, kind: type[Rule], method: str, depth: Depth) -> Any:
    with reporting(f"{own} failed in {method}(depth), which must be a static method"):
        return getattr(kind, method)(depth)


def _within(value: object, least: float, most: float) -> bool:
    return isinstance(value, int | float) and least <= value <= most
