"""An estimate as a range, from the realistic rates to the best case."""

from collections.abc import Mapping
from typing import Any


def ranged(best: Mapping[str, float], realistic: Mapping[str, float]) -> dict[str, Any]:
    """Each key has the best case, and `KEY_range` both ends, the smaller first."""
    return {**best, **{f"{key}_range": sorted((best[key], realistic[key])) for key in best}}


def shown_range(figures: Mapping[str, Any], key: str, form: str) -> str:
    """Such as 41.8–50.4%, for the `form` ".1%". Equal ends are shown once."""
    low, high = (format(end, form) for end in figures[f"{key}_range"])
    return high if low == high else f"{low.removesuffix('%')}–{high}"
