"""A DeepSpeed config's keys, by their rows in the table."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import hjson

from megadeep.errors import UserError
from megadeep.migrate.ds_config.table import NO_EFFECT, REFUSED, TRANSLATED
from megadeep.migrate.translation import Translation
from megadeep.migrate.unknown import MARKER, is_unknown, markers, reasons, shown

AUTO = "auto"
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}
_STRING_OR_UNKNOWN = re.compile(rf'"(?:[^"\\]|\\.)*"|(?:[\w.]*{MARKER.pattern})+[\w.]*')


class Keys:
    """Gives each dotted key's value, and remembers which keys were asked for."""

    def __init__(self, text: str, source: str) -> None:
        self.source = source
        self._values = dict(_flattened(_parsed(text, source)))
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return any(f"{key}.".startswith(f"{name}.") for key in self._values)

    def is_auto(self, key: str) -> bool:
        return self._values.get(key) == AUTO

    def get(self, key: str, kind: type, default: Any = None, auto: Any = None) -> Any:
        """The key's value: `auto` if it is "auto", and `default` if it is absent."""
        assert _row(key, TRANSLATED), key
        self._asked.add(key)
        if auto is not None and self.is_auto(key):
            self._values[key] = auto
        if (value := self._values.get(key)) is None or value == AUTO:
            return None if value else default
        if is_unknown(value):
            raise UserError(
                f"{self.source}: {key} cannot be known without running the script, as it depends on "
                f"{reasons(*value) if isinstance(value, list) else reasons(value)}. Set variables with --var "
                "NAME=VALUE, or give the finished config as a further FILE"
            )
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise UserError(f"{self.source}: {key} must be {_KINDS[kind]}, not {shown(json.dumps(value))}")
        if kind is float and not 0 <= value < math.inf:
            raise UserError(f"{self.source}: {key} must be a number from 0 up, not {value}")
        return value

    def finish(self, result: Translation, unused: str) -> None:
        """Reports each key that has set nothing. `unused` says why one that could have did not."""
        for key, value in self._values.items():
            if key in self._asked:
                if value == AUTO:
                    result.ignore(key, f'"{AUTO}" leaves the value to megadeep\'s config')
            elif _row(key, TRANSLATED):
                result.ignore(key, unused)
            elif reason := _row(key, {patterns: reason for reason, patterns in NO_EFFECT.items()}):
                result.ignore(key, reason)
            elif not (reason := _row(key, REFUSED)):
                result.refuse(shown(key, 100), "megadeep does not know this key, and leaves it out")
            elif not value or self._is_switched_off(key):
                result.ignore(
                    key if key.startswith(("zero", "optimizer")) else key.split(".")[0], "it is off"
                )
            else:
                result.refuse(key if key.startswith(("zero", "optimizer")) else key.split(".")[0], reason)

    def _is_switched_off(self, key: str) -> bool:
        parts = key.split(".")
        return any(
            self._values.get(".".join([*parts[:end], "enabled"])) is False for end in range(1, len(parts))
        )


def _row(key: str, rows: Mapping[str, str]) -> str | None:
    return next(
        (text for names, text in rows.items() if any(fnmatchcase(key, each) for each in names.split())), None
    )


def _parsed(text: str, source: str) -> dict[str, Any]:
    if is_unknown(text):  # A script has written it.
        if not MARKER.sub("", text).strip():
            raise UserError(
                f"{source} depends on {reasons(text)}; give the finished config as a further FILE"
            )
        text = _STRING_OR_UNKNOWN.sub(
            lambda found: found[0] if found[0][0] == '"' else f'"{markers(found[0])}"', text
        )

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise UserError(
                f"{source}: duplicate key {next(name for name in found if names.count(name) > 1)}"
            )
        return found

    try:  # DeepSpeed reads Hjson, which allows comments and trailing commas.
        settings = hjson.loads(text, object_pairs_hook=unique, strict=False)
    except hjson.HjsonDecodeError as error:
        line, message = error.lineno, error.msg
        if not re.search(r'^[^"\n]*("[^"\n]*"[^"\n]*)*(#|//|/\*)', text, re.MULTILINE):
            # Hjson takes a slip for text without quotes, and fails far from it.
            try:
                json.loads(text, strict=False)
            except json.JSONDecodeError as slip:
                line, message = slip.lineno, slip.msg
        raise UserError(f"{source}, line {line}: not valid JSON: {message}") from None
    except (RecursionError, ValueError, OverflowError, IndexError) as error:
        raise UserError(f"{source} is not valid JSON: {shown(str(error))}") from None
    if not isinstance(settings, dict) or not settings:
        raise UserError(f"{source} must hold DeepSpeed's settings, as one JSON object")
    return settings


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A null or an empty section is as good as absent."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif prefix + name == "zero_optimization" and isinstance(value, bool):  # DeepSpeed's first format
            yield "zero_optimization.stage", int(value)
        elif value is not None:
            yield prefix + name, value
