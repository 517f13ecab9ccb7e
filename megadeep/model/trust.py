"""A checkpoint may name classes, and importing one runs code. That needs the user's word."""

from megadeep.config.model import ModelConfig
from megadeep.errors import UserError


def require_trust(config: ModelConfig, trust_code: bool, source: object) -> None:
    """Refuses settings from `source` that name classes, unless the user trusts it."""
    if config.own_classes and not trust_code:
        raise UserError(
            f"{source} has {' and '.join(config.own_classes)}, and importing a class runs its code. "
            "If you trust it, give --trust-code, or trust_code=True in Python"
        )
