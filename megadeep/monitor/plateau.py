"""Noticing a model that has learned how often each token occurs, and nothing more."""

import functools
import statistics
from collections.abc import Callable

import numpy as np

_STRETCH_STEPS = 50
_FLAT = 0.02  # relative change from one stretch to the next
_NEAR = 0.04  # relative distance from the entropy


def unigram_entropy(tokens: np.ndarray) -> float:
    """In nats, with Miller and Madow's correction for the tokens that a sample misses."""
    counts = np.unique(tokens, return_counts=True)[1]
    shares = counts / len(tokens)
    return float(-(shares * np.log(shares)).sum() + (len(counts) - 1) / (2 * len(tokens)))


class PlateauWatch:
    def __init__(self, entropy: Callable[[], float]) -> None:
        """`entropy` is called only once the loss has gone flat."""
        self._entropy = functools.cache(entropy)
        self._losses: list[float] = []
        self._previous = float("inf")
        self._warned = False

    def observe(self, loss: float) -> float | None:
        """The entropy, the first time that the loss is stuck at it."""
        self._losses.append(loss)
        if len(self._losses) < _STRETCH_STEPS:
            return None
        mean, previous = statistics.fmean(self._losses), self._previous
        self._losses, self._previous = [], mean
        flat = abs(mean - previous) < _FLAT * mean
        if self._warned or not flat or abs(mean - self._entropy()) > _NEAR * mean:
            return None
        self._warned = True
        return self._entropy()
