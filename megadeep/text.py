"""Text for people."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PASSWORD = re.compile(r"://[^\s/:@]*:\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]+")


def printable(text: str) -> str:
    """Control characters in a user's file or path must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def without_credentials(text: str) -> str:
    """With the password and the query of each URL in it blanked."""
    return _QUERY.sub(r"\1?…", _PASSWORD.sub("://…@", text))


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
