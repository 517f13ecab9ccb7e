"""Finds the settings that differ between runs, or that changed during a run."""

import json
from typing import Any

from megadeep.report.logs import RunLogs

_OF_EVERY_RUN = ("run.dir",)


def differing_settings(runs: dict[str, RunLogs]) -> list[list[object]]:
    """Returns a table row for each such key, with each run's values and the steps at which they changed."""
    histories = [_history(logs) for logs in runs.values()]
    rows: list[list[object]] = []
    for key in dict.fromkeys(key for history in histories for key in history if key not in _OF_EVERY_RUN):
        known = [history[key] for history in histories if key in history]
        if any(len(values) > 1 or values != known[0] for values in known):
            rows.append([key, *("\n".join(history.get(key, [])) for history in histories)])
    return rows


def _history(logs: RunLogs) -> dict[str, list[str]]:
    starts = {event["step"]: event.get("config") for event in logs.events if event["event"] == "start"}
    history: dict[str, list[str]] = {}
    latest: dict[str, str] = {}
    for step, config in sorted(starts.items()):
        for key, value in _flattened(config).items():
            if latest.get(key) != value:
                history.setdefault(key, []).append(
                    f"after step {step:,}: {value}" if key in latest else value
                )
                latest[key] = value
    return history


def _flattened(config: Any) -> dict[str, str]:
    sections = config.items() if isinstance(config, dict) else ()
    return {
        f"{section}.{key}": value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for section, keys in sections
        if isinstance(keys, dict)
        for key, value in keys.items()
    }
