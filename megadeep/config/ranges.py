"""Settings that fp32 can compute with only within a range."""

from collections.abc import Mapping
from typing import Any

from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.rules import CONSTANTS_RANGE

_RANGES = dict.fromkeys(("model.alpha", "model.beta"), CONSTANTS_RANGE)
_RANGES |= dict.fromkeys(("model.norm_eps", "optimizer.eps"), (1e-30, 1e6))


def refuse_beyond_fp32(config: Config, trained_with: Mapping[str, Mapping[str, Any]] | None = None) -> None:
    """Refuses a setting that is out of fp32's range, unless the weights were `trained_with` that value."""
    for name, (least, most) in _RANGES.items():
        section, key = name.split(".")
        value = getattr(getattr(config, section), key)
        is_new = trained_with is None or value != trained_with[section][key]
        if value is not None and is_new and not least <= value <= most:
            raise UserError(f"{name}={value:g} must be between {least:g} and {most:g}, to fit fp32")
