"""The learning rate, as a function of the steps or the tokens so far."""

import math
from collections.abc import Callable
from numbers import Real

from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.own_code import import_named, reporting
from megadeep.errors import UserError

_STEPS_TRIED = 10_000
# The share of the decay that is left, from the share of its time that is over.
_LEFT: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1. It peaks on the warm-up's last step, and is `min_lr` when the decay ends."""
    if config.has_own_schedule:
        return _warming(config, step, max(config.warmup_steps, 1)) * _own_factor(config, step, steps)
    return _rate(config, step, max(config.warmup_steps, 1), config.decay_steps or steps)


def learning_rate_by_tokens(
    config: OptimizerConfig, step: int, read: int, read_in_warmup: int, tokens: int
) -> float:
    """`read` includes this step's tokens, and `read_in_warmup` is what it was on the last warm-up step."""
    if config.has_own_schedule:
        # The run's length at the mean batch size so far, so that step / steps is the share of tokens read.
        steps = max(step, -(-tokens * step // read))
        if config.warmup_tokens is None:
            return learning_rate(config, step, steps)
        return _warming(config, read, max(config.warmup_tokens, 1)) * _own_factor(config, step, steps)
    end = config.decay_tokens or tokens
    if config.warmup_tokens is not None:
        return _rate(config, min(read, tokens), max(config.warmup_tokens, 1), end)
    if step <= max(config.warmup_steps, 1):
        return learning_rate(config, step, step)
    return _rate(config, min(read, tokens), read_in_warmup, end)


def try_schedule(config: OptimizerConfig, steps: int) -> None:
    """Refuses a user's function that would fail later in the run, or that the ranks would not agree on."""
    for step in (*range(1, steps, -(-steps // _STEPS_TRIED) or 1), max(steps, 1)):
        if _own_factor(config, step, max(steps, 1)) != _own_factor(config, step, max(steps, 1)):
            raise UserError(
                f"optimizer.schedule={config.schedule} gives two results for step {step}; it must depend on "
                "its arguments alone"
            )


def _own_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    function = import_named(setting := f"optimizer.schedule={config.schedule}")
    with reporting(f"{setting} failed when called with ({step}, {steps})"):
        factor = function(step, steps)
    if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
        raise UserError(
            f"{setting} gives {factor!r} at step {step} of {steps}, not a finite number from 0 up"
        )
    return float(factor)


def _warming(config: OptimizerConfig, now: int, peak: int) -> float:
    if now > peak or peak == 1:
        return config.lr
    risen, whole = (math.log(now), math.log(peak)) if config.warmup_shape == "log" else (now, peak)
    return config.initial_lr + (config.lr - config.initial_lr) * risen / whole


def _rate(config: OptimizerConfig, now: int, peak: int, end: int) -> float:
    if now <= peak:
        return _warming(config, now, peak)
    if config.schedule == "constant":
        return config.lr
    if now > end:
        return config.final_lr
    if config.schedule == "inverse-sqrt":
        return max(config.lr * math.sqrt(peak / now), config.final_lr)
    decay_start = max(peak, end * (1 - config.decay_share)) if config.schedule == "wsd" else peak
    done = max(now - decay_start, 0) / (end - decay_start)
    left = _LEFT[config.decay_shape if config.schedule == "wsd" else config.schedule](done)
    return config.final_lr + (config.lr - config.final_lr) * left
