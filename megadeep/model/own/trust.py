"""A checkpoint may name classes, and importing one runs code. That needs the user's word."""

from collections.abc import Sequence

from megadeep.errors import UserError


def require_trust(own_code: Sequence[str], trust_code: bool, source: object) -> None:
    """Refuses the settings from `source` that name code, as `key=value`, unless the user trusts it."""
    if own_code and not trust_code:
        raise UserError(
            f"{source} has {' and '.join(own_code)}, and importing a class runs its code. "
            "If you trust it, give --trust-code, or trust_code=True in Python"
        )
