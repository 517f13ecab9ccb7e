"""Reads a run's settings, and says which of them can change its losses."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from megadeep.checkpoint.run_config import HEADER
from megadeep.checkpoint.url import read_or_empty
from megadeep.config import yaml_text
from megadeep.config.execution import is_execution_setting
from megadeep.config.loading import sections
from megadeep.errors import UserError
from megadeep.report.folders import SWEEP_SETTINGS
from megadeep.report.logs import Record, RunLogs

Settings = dict[str, Any]  # by dotted key


class Stretch(NamedTuple):
    """The steps after `step` trained as the event `start` describes, until the next stretch."""

    step: int
    start: Record


def stretches(logs: RunLogs) -> list[Stretch]:
    """Returns the starts whose steps still stand. A resume or a rollback replaces those after its step."""
    found: list[Stretch] = []
    for event in logs.events:
        if event["event"] == "start":
            latest = Stretch(event["step"], event)
        elif event["event"] == "rollback" and found and isinstance(event.get("to_step"), int):
            latest = Stretch(event["to_step"], found[-1].start)
        else:
            continue
        found = [*(each for each in found if each.step < latest.step), latest]
    return found


def read_settings(logs: RunLogs) -> Settings:
    """Returns the settings in the run's config.yaml, or else those of its last start, or else a sweep's."""
    if (text := _text(logs, "config.yaml")).startswith(HEADER.rstrip()):  # The user's own may be partial.
        config = yaml_text.parse(text, str(logs.folder / "config.yaml"))[0]
    elif starts := logs.events_of("start"):
        config = starts[-1].get("config")
    else:
        planned = dotted(config := _of_a_sweep(logs))  # A sweep does not record how its runs are carried out.
        known = {key: value for key, value in planned.items() if not is_execution_setting(key)}
        return known and known | {"phases": config["phases"] or []}
    if not (settings := dotted(config)):
        return {}
    return settings | {"phases": json.loads(json.dumps(config.get("phases") or [], default=str))}


def _of_a_sweep(logs: RunLogs) -> dict[str, Any]:
    """The sections that a sweep has planned for a run. Its file lists them by dotted key."""
    try:
        planned = dict(json.loads(_text(logs, SWEEP_SETTINGS) or "{}"))
    except (ValueError, TypeError) as error:
        raise UserError(f"{logs.folder / SWEEP_SETTINGS} is not from `megadeep sweep` ({error})") from None
    config = {name: section(planned, name) for name in _defaults()} if planned else {}
    return config | {"phases": planned.get("phases")}


def _text(logs: RunLogs, name: str) -> str:
    try:
        return read_or_empty(logs.folder, name).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def section(settings: Settings, name: str) -> dict[str, Any]:
    """Returns one section's values by their short keys."""
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}


def dotted(config: object) -> Settings:
    """A key that the run's release did not have gets its default, which does what that release did."""
    if not isinstance(config, dict):
        return {}
    settings: Settings = {}
    for name, defaults in _defaults().items():
        if isinstance(keys := config.get(name), dict):
            absent = {key: value for key, value in defaults.items() if key not in keys}
            settings |= {f"{name}.{key}": value for key, value in (keys | absent).items()}
    return json.loads(json.dumps(settings, default=str))


def changed_by_phases(logs: RunLogs) -> Settings:
    """Returns the settings that phases had replaced by the run's last step, with their values then."""
    begun = (event for event in logs.events_of("phase") if (logs.steps[-1:] > event["step"]).any())
    changes = [event["changes"] for event in begun if isinstance(event.get("changes"), dict)]
    return {key: how.get("to") for each in changes for key, how in each.items() if isinstance(how, dict)}


def _affects_maths(key: str) -> bool:
    """Whether a setting other than the seed can change the losses by more than rounding."""
    return not is_execution_setting(key, others=("run", "train.benchmarks"))


def maths_of(logs: RunLogs, settings: Settings) -> dict[str, str]:
    """Returns, as text, all that determines a run's losses except its seed. Seeds of one experiment agree."""
    maths = {key: as_text(value) for key, value in settings.items() if _affects_maths(key)}
    if not maths:
        return {}
    planned = {event["step"] for event in logs.events_of("phase")}
    for resume in logs.events_of("resume"):
        has_trained = (logs.steps[:1] <= resume["step"]).any()
        changes = resume.get("changes") if has_trained and resume["step"] not in planned else None
        for key, change in changes.items() if isinstance(changes, dict) else ():
            if key in maths and isinstance(change, dict):
                maths[key] += f" (until step {resume['step']:,}: {as_text(change.get('from'))})"
    for made in logs.events_of("grow", "average", "import")[:1]:  # Its init_from names only its own folder.
        sources = (made[key] for key in ("method", "checkpoint", "checkpoints", "source") if key in made)
        maths["train.init_from"] = " ".join([made["event"], *map(as_text, sources)])
    # A pause on the way changes nothing, but a run that ends at this limit is a shorter experiment.
    return maths | {
        "train.stop_after": as_text(None if logs.events_of("end") else settings.get("train.stop_after"))
    }


def differing_settings(runs: Sequence[tuple[RunLogs, Settings]]) -> dict[str, list[str]]:
    """Finds the keys that differ between runs or changed during one, and gives each run's values of them."""
    histories, rows = [_history(*run) for run in runs], {}
    for key in dict.fromkeys(key for history in histories for key in history if key != "run.dir"):
        known = [history[key] for history in histories if key in history]
        if any(len(values) > 1 or values != known[0] for values in known):
            rows[key] = ["\n".join(history.get(key, [])) for history in histories]
    return rows


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _history(logs: RunLogs, settings: Settings) -> dict[str, list[str]]:
    history: dict[str, list[str]] = {}
    latest: dict[str, str] = {}
    logged = [(step, dotted(start["config"])) for step, start in stretches(logs) if "config" in start]
    for step, config in logged or [(0, settings)]:
        for key, value in config.items():
            if key != "phases" and latest.get(key) != (text := as_text(value)):
                history.setdefault(key, []).append(f"after step {step:,}: {text}" if key in latest else text)
                latest[key] = text
    return history


@cache
def _defaults() -> dict[str, Settings]:
    return {name: kind.model_construct().model_dump(mode="json") for name, kind in sections().items()}
