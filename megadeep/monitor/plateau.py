"""Detects a model that has learned how often each token occurs, and nothing more."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

_TOKENS_FOR_ENTROPY = 1 << 18
_STRETCH_STEPS = 50
_FLAT = 0.02  # relative change from one stretch to the next
NEAR_ENTROPY = 0.04  # relative distance from the entropy


def unigram_entropy(tokens: np.ndarray) -> float:
    """Estimates the unigram entropy in nats, with the Miller-Madow correction for unseen tokens."""
    counts = np.unique(tokens, return_counts=True)[1]
    shares = counts / len(tokens)
    return float(-(shares * np.log(shares)).sum() + (len(counts) - 1) / (2 * len(tokens)))


def entropy_of_samples(targets_of: Callable[[range], np.ndarray], first: int = 0) -> float:
    """The unigram entropy, estimated from the targets of the training samples from `first` on."""
    count = -(-_TOKENS_FOR_ENTROPY // targets_of(range(first, first + 1)).size)
    targets = targets_of(range(first, first + count))
    return unigram_entropy(targets[targets >= 0])


@dataclass
class PlateauWatch:
    """Detects a flat loss, by comparing the mean of each block of steps with that of the block before."""

    losses: list[float] = field(default_factory=list)
    previous: float | None = None
    warned: bool = False

    def observe(self, loss: float, entropy: Callable[[], float]) -> float | None:
        """Records a loss. Returns the unigram entropy the first time that the loss is stuck at it, else None.

        `entropy` is called only once the loss is flat.
        """
        self.losses.append(loss)
        if len(self.losses) < _STRETCH_STEPS:
            return None
        mean, previous = statistics.fmean(self.losses), self.previous
        self.losses, self.previous = [], mean
        flat = previous is not None and abs(mean - previous) < _FLAT * mean
        if self.warned or not flat or abs(mean - entropy()) > NEAR_ENTROPY * mean:
            return None
        self.warned = True
        return entropy()
