"""From a YAML file and `key=value` overrides to a checked `Config`, or to one error that names the key."""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megadeep.config import yaml_text
from megadeep.config.data import AlignedFiles, NamedSets, Source
from megadeep.config.derived import DERIVED_KEYS, with_derived
from megadeep.config.effects import refuse_without_effect
from megadeep.config.experts import ExpertsConfig
from megadeep.config.files import ConfigFile
from megadeep.config.model import RopeScaling
from megadeep.config.optimizer import RateGroup
from megadeep.config.phases import PhaseConfig
from megadeep.config.section import Section, as_spelt
from megadeep.config.whole import Config, Provenance
from megadeep.errors import UserError, blaming
from megadeep.text import without_credentials

_NEAR = 0.65  # difflib's ratio: `warmup` is near `warmup_steps`, and `lr_decay` is not near `weight_decay`
_ALTERNATIVES = (("steps", "tokens"), ("init_from", "branch_from"))  # keys of `train`
_WITH_GLOBS = {
    "train.freeze": '["*.layers.[0-3].*"]',
    "optimizer.groups": '[{match: "*.attn.*", lr_scale: 2}]',
}
_NESTED: dict[str, type[Section]] = {
    "model.experts": ExpertsConfig,
    "model.rope_scaling": RopeScaling,
    "data.valid": NamedSets,
    "optimizer.groups": RateGroup,
    "phases.": PhaseConfig,
}


def sections() -> dict[str, type[Section]]:
    types: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
    del types["phases"]
    return types


def config_of(files: Sequence[ConfigFile], overrides: Sequence[str]) -> Config:
    """Lays each file over the one that it extends, applies the overrides, and checks the result."""
    settings: dict[str, Any] = {"run": {"dir": f"runs/{Path(files[-1].path).stem}"}}
    places: dict[str, str] = {}
    stated: set[str] = set()
    for file in files:
        for section, keys in file.settings.items():
            if keys is not None or section not in settings:  # An empty section changes nothing.
                settings = _overridden(_displaced(settings, section, keys), [section], keys, section)
            if isinstance(keys, dict) and not file.is_shipped:
                stated |= {f"{section}.{key}" for key in keys}
        replaced = (key for key in file.lines if "." in key and key != "model.experts")
        places = _without(places, *replaced)
        places |= {key: f"{file.path}, line {line}: " for key, line in file.lines.items()}
    return resolve_config(settings, overrides, places, stated)


def resolve_config(
    settings: dict[str, Any],
    overrides: Sequence[str],
    places: Mapping[str, str] | None = None,
    stated: Collection[str] | None = None,
) -> Config:
    """Applies the overrides and checks the result.

    `places` starts an error about each dotted key. `stated` are the keys that the user's own files set; by
    default, all.
    """
    places = places or {}
    typed: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise UserError(f"the override {override!r} must look like section.key=value")
        value = _parsed(key, text)
        settings = _changed(settings, key, value)
        is_section = isinstance(value, dict) and "." not in key
        changed = {f"{key}.{part}": each for part, each in value.items()} if is_section else {key: value}
        places = _without(places, *changed)
        typed = {key: each for key, each in typed.items() if key not in changed} | changed
    settings |= {section: {} for section in sections() if settings.get(section) is None}
    config = _with_resolved_phases(_validated(settings | {"phases": settings.get("phases") or ()}, places))
    typed = {key: value for key, value in typed.items() if key.partition(".")[0] in sections()}
    _refuse_idle_settings(config, typed)

    derived = frozenset(key for key in DERIVED_KEYS if value_at(settings, key) is None)
    values = dotted(config.sections())
    chosen = {*(values if stated is None else stated), *map(setting_of, typed)} - derived
    for pair in ({f"train.{name}" for name in names} for names in _ALTERNATIVES):
        chosen |= pair if chosen & pair else set()
    provenance = Provenance(
        overrides=json.loads(json.dumps(typed, default=str)),
        unstated={key: value for key, value in values.items() if key not in chosen},
        derived=derived,
        run_dir=os.path.normpath(str(as_spelt(settings["run"]["dir"]))),
    )
    return config.with_provenance(provenance)


def _parsed(key: str, text: str) -> Any:
    try:
        return yaml_text.parse_value(text, f"override {key}")
    except UserError as error:
        if example := _WITH_GLOBS.get(key):  # YAML gives * and [ ] meanings of its own.
            error.args = (f"{error}; put each pattern in quotes, as in '{key}={example}'",)
        raise


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with these dotted keys changed, and the other derived ones derived again."""
    settings: dict[str, Any] = config.model_dump(mode="json")
    keys = unstated_keys(config)
    for key, value in (dict.fromkeys(config.provenance.derived & keys) | dict(values)).items():
        settings = _changed(settings, key, value)
    changed = _with_resolved_phases(_validated(settings, {}))
    unstated = {key: value for key, value in dotted(changed.sections()).items() if key in keys}
    return changed.with_provenance(replace(config.provenance, unstated=unstated))


def unstated_keys(config: Config) -> set[str]:
    """The keys that the user has left to a default or a shipped config, and has not changed since."""
    values = dotted(config.sections())
    return {key for key, value in config.provenance.unstated.items() if values[key] == value}


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The sections' values by keys such as `optimizer.lr`. The phases are left out."""
    return {f"{name}.{key}": value for name in sections() for key, value in settings.get(name, {}).items()}


def setting_of(key: str) -> str:
    """Cuts a dotted key down to `section.key`: `data.train.0.weight` becomes `data.train`."""
    return ".".join(key.split(".")[:2])


def value_at(settings: Any, key: str, absent: Any = None) -> Any:
    """The value of a dotted key of any depth."""
    try:
        for part in key.split("."):
            settings = settings[int(part) if isinstance(settings, list) else part]
    except (LookupError, TypeError, ValueError):
        return absent
    return settings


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


def _with_resolved_phases(config: Config) -> Config:
    """Replaces the values that each phase sets by their checked forms, in which paths are absolute."""
    phases = []
    for phase, own in zip(config.phases, phase_configs(config)[1:], strict=True):
        settings = own.sections()
        # A key is absent if a later one has replaced its parent.
        held = {key: value_at(settings, key, absent=value) for key, value in phase.set.items()}
        phases.append(phase.model_copy(update={"set": held}))
    return config.model_copy(update={"phases": tuple(phases)})


def _refuse_idle_settings(config: Config, overridden: Collection[str]) -> None:
    configs = phase_configs(config)
    for key in overridden:
        refuse_without_effect(key, configs)
    for number, phase in enumerate(config.phases):
        with blaming(f"phases.{number}"):
            for key in phase.set:  # A trial may cut the file's layers, and keep its phases.
                refuse_without_effect(key, configs[number + 1 :], at_any_depth=True)


def _changed(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Returns a copy of the settings with one override applied."""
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
    """Clears the alternative of the key that is being set, such as `train.tokens` for `train.steps`."""
    given = value if key == "train" and isinstance(value, dict) else {key.removeprefix("train."): value}
    for names in _ALTERNATIVES:
        train = settings.get("train")
        if isinstance(train, dict) and any(given.get(name) is not None for name in names):
            settings = settings | {"train": {name: each for name, each in train.items() if name not in names}}
    return settings


def _validated(settings: dict[str, Any], places: Mapping[str, str]) -> Config:
    try:
        return Config.model_validate(with_derived(settings))
    except ValidationError as error:
        errors = [(".".join(map(str, found["loc"])), found) for found in error.errors()]
    # A misspelt key also makes the right one missing, and the spelling is the cause.
    key, first = min(errors, key=lambda each: each[1]["type"] != "extra_forbidden")
    missing = [key for key, found in errors if found["type"] == "missing"]
    if isinstance(train := settings["train"], dict) and train.get("steps") is train.get("tokens") is None:
        missing.append("train.steps (or train.tokens)")
    if missing and first["type"] != "extra_forbidden":
        *others, last = missing
        raise UserError(f"{', '.join(others)} and {last} are required" if others else f"{last} is required")
    raise UserError(("" if key in sections() else places.get(key, "")) + _explain(key, first))


def _without(places: Mapping[str, str], *keys: str) -> dict[str, str]:
    """Forgets where those keys stood, and all below them, and the settings that they are parts of."""
    replaced = tuple(f"{key}." for key in keys)
    holders = {setting_of(key) for key in keys}
    return {
        key: place
        for key, place in places.items()
        if not f"{key}.".startswith(replaced) and key not in holders
    }


def _overridden(settings: Any, parts: list[str], value: Any, key: str) -> Any:
    """A copy of `settings` with the value replaced; a copy, because aliases share their mappings."""
    if not parts:
        if not (isinstance(settings, dict) and isinstance(value, dict)):
            return value
        if key == "model" and "experts" in value:  # Its keys are merged like a section's.
            value = value | {"experts": _overridden(settings.get("experts"), [], value["experts"], "experts")}
        return settings | value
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
    if error["type"] == "model_type":
        return f"{key} must hold keys and values, not {reprlib.repr(error['input'])}"
    message = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    message = message.replace("a valid tuple", "a list, in [brackets]")
    message = message.replace("a valid dictionary", f"keys and values, as in {key}.NAME=VALUE")
    if not key or key in sections():  # A check that spans several keys names them itself.
        return message
    if key.startswith("phases."):
        return f"{key}: {message}"
    shown = without_credentials(value) if isinstance(value := error["input"], str) else value
    return f"{key}={reprlib.repr(shown)}: {message}"


def _advice(key: str, value: Any) -> str:
    """Returns a hint for an unknown key: the nearest known key, or else the keys that are valid there."""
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
    for names, cutoff in ((siblings, 0.9), (anywhere, 1.0), (siblings, _NEAR), (anywhere, 0.8)):
        if nearest := difflib.get_close_matches(last[:200], names, n=1, cutoff=cutoff):
            return f"did you mean {names[nearest[0]]}?"
    return f"{parent or 'a config'} takes {', '.join(siblings)}"
