"""From a YAML file and `key=value` overrides to a checked `Config`, or to one error that names the key."""

import difflib
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from megadeep.config import yaml_text
from megadeep.config.data import AlignedFiles, NamedSets, Source
from megadeep.config.files import read_chain
from megadeep.config.files import shipped_configs as shipped_configs
from megadeep.config.model import RopeScaling
from megadeep.config.phases import Phase
from megadeep.config.section import Section
from megadeep.config.whole import Config
from megadeep.errors import UserError, blaming
from megadeep.text import without_credentials

_NEAR = 0.65  # difflib's ratio: `warmup` is near `warmup_steps`, and `lr_decay` is not near `weight_decay`
_LENGTHS = ("steps", "tokens")
_NESTED: dict[str, type[Section]] = {
    "model.rope_scaling": RopeScaling,
    "data.valid": NamedSets,
    "phases.": Phase,
}


def sections() -> dict[str, type[Section]]:
    types: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
    del types["phases"]
    return types


def load_config(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Reads a YAML file or a shipped config, applies `section.key=value` overrides, and checks the result."""
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list, such as [{overrides!r}]")
    settings: dict[str, Any] = {}
    places: dict[str, str] = {}
    for file in read_chain(os.fspath(name)):
        for section, keys in file.settings.items():
            if keys is not None or section not in settings:  # An empty section changes nothing.
                settings = _overridden(_displaced(settings, section, keys), [section], keys, section)
        places = _without(places, *(key for key in file.lines if "." in key))
        places |= {key: f"{file.path}, line {line}: " for key, line in file.lines.items()}
    return resolve_config(settings, overrides, places)


def resolve_config(
    settings: dict[str, Any], overrides: Sequence[str], places: Mapping[str, str] | None = None
) -> Config:
    """Applies the overrides and checks the result. `places` starts an error about each dotted key."""
    places = places or {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(f"the override {override!r} must look like section.key=value")
        value = yaml_text.parse_value(text, f"override {key}")
        settings = _changed(settings, key, value)
        changed = [f"{key}.{part}" for part in value] if isinstance(value, dict) and "." not in key else [key]
        places = _without(places, *changed)
    # An absent or empty section is reported by its first missing key.
    settings |= {section: {} for section in sections() if settings.get(section) is None}
    config = _validated(settings | {"phases": settings.get("phases") or ()}, places)
    later = phase_configs(config)[1:]
    return config.model_copy(update={"phases": tuple(map(_resolved, config.phases, later))})


def phase_configs(config: Config) -> list[Config]:
    """`config`, and then the config of each phase. Each holds only the phases after its own."""
    configs = [config]
    for number, phase in enumerate(config.phases):
        settings: dict[str, Any] = configs[-1].sections() | {"phases": config.phases[number + 1 :]}
        with blaming(f"phases.{number}"):
            for key, value in phase.set.items():
                settings = _changed(settings, key, value)
            configs.append(_validated(settings, {}))
    return configs


def _resolved(phase: Phase, config: Config) -> Phase:
    """With its values as its `config` holds them: paths are absolute, so they hold in any folder."""

    def held(key: str) -> Any:
        value: Any = config.sections()
        with suppress(LookupError, TypeError, ValueError):  # A later key may have replaced its parent.
            for part in key.split("."):
                value = value[int(part) if isinstance(value, list) else part]
            return value
        return phase.set[key]

    return phase.model_copy(update={"set": {key: held(key) for key in phase.set}})


def _changed(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """With one override applied."""
    if found := re.fullmatch(r"phases\.(\d+)\.set\.(.+)", key):  # Its keys hold dots, and apply in order.
        phases, (number, own) = settings.get("phases"), (int(found[1]), found[2])
        if isinstance(phases, list) and number < len(phases) and isinstance(phases[number], dict):
            keys = phases[number].get("set")
            kept = (
                {name: each for name, each in keys.items() if name != own} if isinstance(keys, dict) else {}
            )
            phase = phases[number] | {"set": kept | {own: value}}
            return settings | {"phases": [*phases[:number], phase, *phases[number + 1 :]]}
    changed: dict[str, Any] = _overridden(_displaced(settings, key, value), key.split("."), value, key)
    return changed


def _displaced(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A run's length in steps displaces an earlier one in tokens, and the other way round."""
    given = value if key == "train" and isinstance(value, dict) else {key.removeprefix("train."): value}
    train = settings.get("train")
    if isinstance(train, dict) and any(given.get(name) is not None for name in _LENGTHS):
        settings = settings | {"train": {name: each for name, each in train.items() if name not in _LENGTHS}}
    return settings


def _validated(settings: dict[str, Any], places: Mapping[str, str]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(str(part) for part in first["loc"])
        where = "" if key in sections() else places.get(key, "")
        raise UserError(where + _explain(key, first)) from None


def _without(places: Mapping[str, str], *keys: str) -> dict[str, str]:
    """Forgets where those keys, and all below them, stood."""
    replaced = tuple(f"{key}." for key in keys)
    return {key: place for key, place in places.items() if not f"{key}.".startswith(replaced)}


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
        return f"unknown key {key}; {_advice(key, error['input'])}"
    if error["type"] == "missing":
        return f"{key} is required"
    if error["type"] == "model_type":
        return f"{key} must hold keys and values, not {reprlib.repr(error['input'])}"
    message = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    message = message.replace("a valid tuple", "a list, in [brackets]")
    if not key or key in sections():  # A check that spans several keys names them itself.
        return message
    if key.startswith("phases."):
        return f"{key}: {message}"
    shown = without_credentials(value) if isinstance(value := error["input"], str) else value
    return f"{key}={reprlib.repr(shown)}: {message}"


def _advice(key: str, value: Any) -> str:
    """For an unknown key: the known one that it nearly is, or else the keys that its place takes."""
    keys = [f"{name}.{field}" for name, section in sections().items() for field in section.model_fields]
    if key in keys:  # Written with a dot in the file.
        return "in a file, a key is indented under its section"
    if key == "extends":
        return "only a file can extend another"
    parent, _, last = key.rpartition(".")
    if nested := [section for place, section in _NESTED.items() if parent.startswith(place)]:
        siblings = {name: name for name in nested[0].model_fields}
    elif "." in parent:  # Inside a source of data.
        siblings = {name: name for name in (*Source.model_fields, *AlignedFiles.model_fields)}
    elif parent in sections():
        siblings = {name: f"{parent}.{name}" for name in sections()[parent].model_fields}
    else:
        siblings = {name: name for name in ("extends", *Config.model_fields)}
    may_be_misplaced = "." not in parent and (parent or not isinstance(value, dict))
    anywhere = {known.partition(".")[2]: known for known in reversed(keys)} if may_be_misplaced else {}
    for names, cutoff in ((anywhere, 1.0), (siblings, _NEAR), (anywhere, 0.8)):
        if nearest := difflib.get_close_matches(last[:200], names, n=1, cutoff=cutoff):
            return f"did you mean {names[nearest[0]]}?"
    return f"{parent or 'a config'} takes {', '.join(siblings)}"
