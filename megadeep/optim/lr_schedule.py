"""The learning rate, as a function of the step alone."""

import math

from megadeep.config.optimizer import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1. It peaks on the warm-up's last step, and is `min_lr` on step `steps`."""
    peak = max(config.warmup_steps, 1)
    if step <= peak:
        return config.lr * step / peak
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "inverse-sqrt":
        return max(config.lr * math.sqrt(peak / step), config.min_lr)
    decay_start = max(peak, steps * (1 - config.decay_share)) if config.schedule == "wsd" else peak
    done = max(step - decay_start, 0) / (steps - decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.min_lr + (config.lr - config.min_lr) * left
