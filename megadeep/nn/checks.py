"""Checks of the numbers that users pass in."""

import math
from numbers import Real


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value} must be positive and finite")
