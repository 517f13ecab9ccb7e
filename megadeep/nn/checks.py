"""Checks of the numbers that users pass in."""

import math
from numbers import Real

from megadeep.rules import CONSTANTS_RANGE


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value} must be positive and finite")


def check_constant(name: str, value: float) -> None:
    """Checks that a user's α or β is in the allowed range."""
    check_positive(name, value)
    least, most = CONSTANTS_RANGE
    if not least <= value <= most:
        raise ValueError(f"{name}={value} must be between {least:g} and {most:g}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(choices)}")
