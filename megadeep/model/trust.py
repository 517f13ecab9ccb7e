"""A checkpoint may name classes, and importing one runs code. That needs the user's word."""

from collections.abc import Iterable

from megadeep.config.model import ModelConfig
from megadeep.errors import UserError


def require_trust(
    config: ModelConfig, trust_code: bool, source: object, callbacks: Iterable[str] = ()
) -> None:
    """Refuses settings from `source` that name classes, unless the user trusts it."""
    classes = [*config.own_classes, *(f"train.callbacks={name}" for name in callbacks)]
    if classes and not trust_code:
        raise UserError(
            f"{source} has {' and '.join(classes)}, and importing a class runs its code. "
            "If you trust it, give --trust-code, or trust_code=True in Python"
        )
