"""Stands in for text that only running a script would give.

A marker is part of an ordinary string, and has no spaces or quotes. So it passes through variables, arrays
and word splitting, and is reported only if a flag that matters ends up holding it.
"""

import re
from typing import Literal

from megadeep.text import without_credentials

# An environment variable that nothing sets, an argument of the script, text that holds no flag, or
# anything else.
Kind = Literal["e", "a", "v", "x"]
MARKER = re.compile("\0([eavx])([0-9a-f]*)\0")
_HARMLESS = re.compile(
    r"#?[-–—]+[A-Za-z][\w-]*=?|\w+=(?=[^=])|(?:[\d.e-]{1,12}|true|false|#)$", re.IGNORECASE
)


def unknown(reason: str, kind: Kind = "x") -> str:
    """`reason` completes "it depends on"."""
    return f"\0{kind}{reason.encode(errors='backslashreplace').hex()}\0"


def is_unknown(value: object) -> bool:
    return any(map(is_unknown, value)) if isinstance(value, list) else "\0" in str(value)


def is_unset(text: str, kinds: str = "ea") -> bool:
    """Whether the text would be empty in a script that is started with no arguments and no environment."""
    return not MARKER.sub(lambda found: "" if found[1] in kinds else "x", text)


def markers(*texts: str) -> str:
    """The markers alone, which stand for whatever is computed from these texts."""
    return "".join(dict.fromkeys(found[0] for text in texts for found in MARKER.finditer(text)))


def reasons(*texts: str) -> str:
    return " and ".join(bytes.fromhex(found[2]).decode() for found in MARKER.finditer(markers(*texts)))


def shown(text: str, most: int = 60) -> str:
    """The text on one short line, for a message."""
    line = without_credentials(" ".join(MARKER.sub("…", text).split()))
    return line if len(line) <= most else f"{line[: most - 1]}…"


def masked(text: str) -> str:
    """The same with only names and short numbers, as a script's other words may be tokens or keys."""
    kept = {word: found[0] if (found := _HARMLESS.match(word)) else "" for word in text.split()}
    return shown(" ".join(kept[word] + "…" * (kept[word] != word) for word in text.split()))
