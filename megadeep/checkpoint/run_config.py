"""Loading a config. A run folder's own `config.yaml` follows that folder wherever it is moved or copied."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megadeep.checkpoint import upgrade
from megadeep.checkpoint.identity import is_same_folder
from megadeep.checkpoint.url import read_or_empty
from megadeep.config import yaml_text
from megadeep.config.files import ConfigFile, read_chain
from megadeep.config.loading import config_of, value_at
from megadeep.config.whole import Config

HEADER = "# The settings of this run's latest start. `megadeep train` accepts this file as it is.\n"


def load_config(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Reads a config, applies overrides, and returns the checked settings for `Trainer`.

    `name` is a YAML file or a shipped config such as "tiny". `overrides` is a list of strings as on the
    command line, such as `["model.layers=48"]`. A mistake raises `UserError`.
    """
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list, such as [{overrides!r}]")
    *bases, last = read_chain(os.fspath(name))
    return config_of([*(_as_of_today(base, is_base=True) for base in bases), _as_of_today(last)], overrides)


def config_text(config: Config) -> str:
    return HEADER + yaml_text.dump(config.model_dump(mode="json"))


def _as_of_today(file: ConfigFile, is_base: bool = False) -> ConfigFile:
    """Upgrades a config file that a run wrote, and points its paths at the folder that holds it now."""
    if not file.text.startswith(HEADER.rstrip()):
        return file
    path = Path(os.path.abspath(file.path))
    folder, in_its_folder = (
        path.parent,
        path.name == "config.yaml" and (path.parent / "events.jsonl").exists(),
    )
    settings = upgrade.run_config(file.settings, partial(read_or_empty, folder if in_its_folder else path))
    written, mirror = (str(value_at(settings, key)) for key in ("run.dir", "checkpoint.mirror"))
    stays = (is_same_folder(folder, each) for each in (written, mirror.removeprefix("file://")))
    if in_its_folder and isinstance(settings.get("run"), dict) and not any(stays):
        settings = _relocated(settings, written, str(folder))
        settings["run"] |= {"dir": str(folder)}
    if is_base and isinstance(run := settings.get("run"), dict):  # What extends it is another run.
        settings = settings | {"run": {key: value for key, value in run.items() if key != "dir"}}
    return file._replace(settings=settings)


def _relocated(value: Any, old: str, new: str) -> Any:
    """Redirects each path inside the `old` folder to the `new` one, unless its file stayed behind."""
    if isinstance(value, dict):
        return {key: _relocated(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_relocated(each, old, new) for each in value]
    if isinstance(value, str) and value.startswith(f"{old}/"):
        moved = new + value.removeprefix(old)
        return moved if os.path.exists(moved) or not os.path.exists(value) else value
    return value
