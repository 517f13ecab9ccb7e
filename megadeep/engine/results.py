"""What a step comes back with. It is the same on every rank."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self


class Fault(NamedTuple):
    """Where a value that is not finite first appeared."""

    phase: str  # "forward" or "backward"
    stack: str | None = None  # None: in no layer
    layer: int | None = None

    @classmethod
    def first_in(cls, phase: str, layers: list[dict[str, Any]], signal: str) -> Self:
        bad = next((layer for layer in layers if not math.isfinite(layer[signal])), None)
        return cls(phase) if bad is None else cls(phase, bad["stack"], bad["layer"])

    def __str__(self) -> str:
        what = "the loss" if self.phase == "forward" else "the gradient"
        if self.stack is None:
            return f"{what} is not finite, though no layer shows the cause"
        return f"{what} is not finite, starting in the {self.phase} pass of {self.stack} layer {self.layer}"


class StepResult(NamedTuple):
    loss: float  # the mean over the whole batch's counted tokens, plus the added losses
    grad_norm: float  # of the whole model, before clipping
    tokens: int
    layers: list[dict[str, Any]]  # on a monitored step
    fault: Fault | None  # if set, no rank changed a weight
    flops: float  # of the whole batch's forward and backward passes, as MFU counts them
    added_losses: Mapping[str, float] = {}  # the terms of `loss` that layers have added, by name
