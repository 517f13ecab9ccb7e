"""Helpers that format text for the screen and the logs."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PASSWORD = re.compile(r"://[^\s/:@]*:\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]+")


def printable(text: str) -> str:
    """Escapes control characters, so that a user's file or path cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def without_credentials(text: str) -> str:
    """Blanks the password and the query of each URL in the text."""
    return _QUERY.sub(r"\1?…", _PASSWORD.sub("://…@", text))


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
