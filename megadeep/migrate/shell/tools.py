"""The output of the few programs that scripts use to compute a value or to fill in a template."""

import os
import re
from collections.abc import Callable

from megadeep.migrate.files import MAX_CHARACTERS
from megadeep.migrate.shell.values import calculate
from megadeep.migrate.unknown import is_unknown, markers

_LONGEST_SEQUENCE = 10_000


def output(words: list[str], piped: str, read: Callable[[str], str | None]) -> str | None:
    """What a command prints, or None if that is not known here. `read` gives a file's text, if it can."""
    match words:
        case ["echo", *rest]:
            options = rest.pop(0) if rest and re.fullmatch("-[ne]+", rest[0]) else ""
            text = " ".join(rest) + "\n" * ("n" not in options)
            return text.replace("\\n", "\n").replace("\\t", "\t") if "e" in options else text
        case ["cat"]:
            return piped
        case ["cat", path]:
            return read(path)
        case ["dirname" | "basename" | "realpath", *_, path] | ["readlink", "-f", path] if is_unknown(path):
            return markers(path)
        case ["dirname", path] | ["dirname", "--", path]:
            return (os.path.dirname(path.rstrip("/")) or ".") + "\n"
        case ["basename", path]:
            return os.path.basename(path.rstrip("/")) + "\n"
        case ["realpath", path] | ["readlink", "-f", path]:
            return path + "\n"
        case ["expr", *terms]:
            return calculate(" ".join(terms))
        case ["bc"]:
            return None if "**" in piped else calculate(piped.replace("^", "**"))
        case ["seq", first, last] if re.fullmatch(r"\d{1,9} \d{1,9}", f"{first} {last}"):
            numbers = range(int(first), int(last) + 1)
            return "\n".join(map(str, numbers)) if len(numbers) <= _LONGEST_SEQUENCE else None
        case ["sed", script] | ["sed", "-e", script]:
            return _replaced(script, piped)
        case ["sed", script, path] | ["sed", "-e", script, path]:
            return None if (template := read(path)) is None else _replaced(script, template)
    return None


def written(words: list[str], read: Callable[[str], str | None]) -> dict[str, str | None]:
    """The files that a command writes, each with its text, or None if that is not known here."""
    match words:
        case ["cp" | "mv" | "ln", *_, source, target]:
            return {target: read(source)}
        case ["sed", "-i", script, path] | ["sed", "-i", "-e", script, path]:
            return {path: None if (text := read(path)) is None else _replaced(script, text)}
        case ["sed" | "perl", *options, path] if any(
            re.match("-[a-zE]*i|--in-place", each) for each in options
        ):
            return {path: None}
    return {}


def _replaced(script: str, text: str) -> str | None:
    """Only `s/WORD/text/`, with which Megatron-DeepSpeed's scripts fill in their config."""
    if not (found := re.fullmatch(r"s([/|#])(\w+)\1((?:(?!\1)[^\\&]){0,1000})\1(g?)", script)):
        return None
    if text.count(found[2]) * len(found[3]) > MAX_CHARACTERS:
        return None
    return "".join(line.replace(found[2], found[3], -1 if found[4] else 1) for line in text.splitlines(True))
