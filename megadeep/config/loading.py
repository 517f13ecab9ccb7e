"""From a YAML file and `key=value` overrides to a checked `Config`, or to one error that names the key."""

import difflib
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megadeep.config import yaml_text
from megadeep.config.data import AlignedFiles, Source
from megadeep.config.section import Section
from megadeep.config.whole import Config
from megadeep.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent


def sections() -> dict[str, type[Section]]:
    types: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
    return types


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package; in a checkout they lie beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """`name` is a YAML file or the name of a shipped config."""
    path = _locate(name)
    settings, lines = yaml_text.read(path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold the sections {', '.join(sections())}")
    return resolve_config(settings, overrides, path, lines)


def resolve_config(
    settings: dict[str, Any], overrides: Sequence[str], path: str = "", lines: Mapping[str, int] | None = None
) -> Config:
    """`lines` says where in `path` each dotted key stands."""
    lines = lines or {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(f"the override {override!r} must look like section.key=value")
        settings = _overridden(settings, key.split("."), yaml_text.parse_value(text, f"override {key}"), key)
        lines = {dotted: line for dotted, line in lines.items() if not f"{dotted}.".startswith(f"{key}.")}
    # An absent or empty section is reported by its first missing key.
    settings |= {section: {} for section in sections() if settings.get(section) is None}
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(str(part) for part in first["loc"])
        where = f"{path}, line {lines[key]}: " if key in lines and key not in sections() else ""
        raise UserError(where + _explain(key, first)) from None


def _locate(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    shipped = shipped_configs()
    if name in shipped:
        return str(shipped[name])
    if os.path.isfile(inside := os.path.join(path, "config.yaml")):
        raise UserError(f"{name} is a folder; to go on with that run, give {inside}")
    raise UserError(f"no config file {name}; the shipped configs are {', '.join(shipped)}")


def _overridden(settings: Any, parts: list[str], value: Any, key: str) -> Any:
    """A copy of `settings` with the value replaced; a copy, because aliases share their mappings."""
    if not parts:
        return {**settings, **value} if isinstance(settings, dict) and isinstance(value, dict) else value
    head, *rest = parts
    if isinstance(settings, list) and head.isdecimal() and int(head) < len(settings):
        return [_overridden(x, rest, value, key) if i == int(head) else x for i, x in enumerate(settings)]
    if settings is None and head.isdecimal():
        raise UserError(
            f"the override {key} names an item of a list that the file does not set; give it whole"
        )
    if not isinstance(settings, dict | None):
        raise UserError(f"the override {key} does not exist: the value before .{head} has no such part")
    settings = settings or {}
    return {**settings, head: _overridden(settings.get(head), rest, value, key)}


def _explain(key: str, error: Mapping[str, Any]) -> str:
    if error["type"] == "extra_forbidden":
        return f"unknown key {key}; {_suggest(key, error['input'])}"
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "model_type":
        return f"{key} must hold keys and values, not {reprlib.repr(error['input'])}"
    message = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    if not key or key in sections():  # A check that spans several keys names them itself.
        return message
    return f"{key}={reprlib.repr(error['input'])}: {message}"


def _suggest(key: str, value: Any) -> str:
    keys = [f"{name}.{field}" for name, section in sections().items() for field in section.model_fields]
    if key in keys:  # Written with a dot in the file.
        return "in a file, a key is indented under its section"
    parent, _, last = key.rpartition(".")
    if "." in parent:  # Inside a source of data.
        parts = [*Source.model_fields, *AlignedFiles.model_fields]
        return f"did you mean {difflib.get_close_matches(last[:200], parts, n=1, cutoff=0)[0]}?"
    siblings = [known for known in keys if known.partition(".")[0] == key.partition(".")[0]]
    misplaced = [known for known in keys if known.endswith(f".{last}")]
    if "." not in key and isinstance(value, dict):
        misplaced, siblings = [], list(sections())
    nearest = misplaced or difflib.get_close_matches(key[:200], siblings or keys, n=1, cutoff=0)
    return f"did you mean {nearest[0]}?"
