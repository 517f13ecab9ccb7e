"""The learning rate, as a function of the steps or the tokens so far."""

import math

from megadeep.config.optimizer import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1. It peaks on the warm-up's last step, and is `min_lr` on step `steps`."""
    return _rate(config, step, max(config.warmup_steps, 1), steps)


def learning_rate_by_tokens(
    config: OptimizerConfig, step: int, read: int, read_in_warmup: int, tokens: int
) -> float:
    """`read` includes this step's tokens, and `read_in_warmup` is what it was on the last warm-up step."""
    if config.warmup_tokens is not None:
        return _rate(config, min(read, tokens), max(config.warmup_tokens, 1), tokens)
    if step <= max(config.warmup_steps, 1):
        return learning_rate(config, step, step)
    return _rate(config, min(read, tokens), read_in_warmup, tokens)


def _rate(config: OptimizerConfig, now: int, peak: int, end: int) -> float:
    if now <= peak:
        return config.lr * now / peak
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "inverse-sqrt":
        return max(config.lr * math.sqrt(peak / now), config.final_lr)
    decay_start = max(peak, end * (1 - config.decay_share)) if config.schedule == "wsd" else peak
    done = max(now - decay_start, 0) / (end - decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.final_lr + (config.lr - config.final_lr) * left
