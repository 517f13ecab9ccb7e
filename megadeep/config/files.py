"""Finds and reads a config file, and the files that it extends."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from megadeep.config import yaml_text
from megadeep.config.section import as_spelt
from megadeep.config.whole import Config
from megadeep.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent


class ConfigFile(NamedTuple):
    path: str
    text: str
    settings: dict[str, Any]
    lines: dict[str, int]  # of each dotted key

    @property
    def is_shipped(self) -> bool:
        return Path(self.path).resolve() in shipped_configs().values()


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package; in a checkout they lie beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_chain(name: str) -> list[ConfigFile]:
    """The file or shipped config `name`, after the files that it extends."""
    chain = [_read(_locate(name))]
    while (base := as_spelt((file := chain[-1]).settings.pop("extends", None))) is not None:
        where = f"{file.path}, line {file.lines.get('extends', 1)}: extends"
        if not isinstance(base, str) or not base:
            raise UserError(f"{where} must be one path, or the name of a shipped config")
        path = _locate(base, os.path.dirname(file.path), f"{where}: ")
        if any(os.path.samefile(path, earlier.path) for earlier in chain):
            cycle = " → ".join([*(earlier.path for earlier in chain), path])
            raise UserError(f"{where} makes a cycle: {cycle}")
        chain.append(_read(path))
    return chain[::-1]


def _locate(name: str, folder: str = "", where: str = "") -> str:
    path = os.path.join(folder, os.path.expanduser(name))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    shipped = shipped_configs()
    if name in shipped:
        return str(shipped[name])
    if os.path.isfile(inside := os.path.join(path, "config.yaml")):
        purpose = "extend" if where else "go on with"
        raise UserError(f"{where}{name} is a folder; to {purpose} that run, give {inside}")
    raise UserError(f"{where}no config file {path}; the shipped configs are {', '.join(shipped)}")


def _read(path: str) -> ConfigFile:
    text = _text(path)
    settings, lines = yaml_text.parse(text, path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold the sections {', '.join(Config.model_fields)}")
    return ConfigFile(path, text, settings, lines)


def _text(path: str) -> str:
    """Reads a config file as UTF-8, or as UTF-16 if it has that byte-order mark."""
    try:
        with open(path, "rb") as file:
            raw = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}") from None
    if len(raw) > yaml_text.MAX_BYTES:
        raise UserError(f"{path} is larger than {yaml_text.MAX_BYTES // 1024} KiB, the limit for a config")
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid text; save the file as UTF-8") from None
