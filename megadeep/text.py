"""Helpers that format text for the screen and the logs."""

import re
from collections.abc import Sequence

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


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns an indented line for each row, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
