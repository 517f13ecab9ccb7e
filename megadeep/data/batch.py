"""What the model is fed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
"""A target that the loss does not count."""

Tokens = NDArray[np.integer]


class Batch(NamedTuple):
    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]


def next_token_batch(windows: Sequence[Tokens], seq_len: int) -> Batch:
    """A row for each window of up to `seq_len + 1` tokens. Short rows are filled with uncounted targets."""
    inputs = np.zeros((len(windows), seq_len), np.int64)
    targets = np.full((len(windows), seq_len), IGNORE, np.int64)
    for row, window in enumerate(windows):
        filled = len(window[1:])
        inputs[row, :filled] = window[:-1]
        targets[row, :filled] = window[1:]
    return Batch(inputs, targets)
