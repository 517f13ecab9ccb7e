"""From the `--vary` arguments to a list of runs, each with its folder's name and its checked config."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megadeep.checkpoint.run_config import load_config
from megadeep.config import yaml_text
from megadeep.config.files import read_chain
from megadeep.config.loading import dotted
from megadeep.config.ranks import ranks_to_start
from megadeep.config.whole import Config
from megadeep.errors import UserError, blaming

Choice = dict[str, str]  # by key, each value as it was typed

_SEED = "run.seed"
_TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')|.""", re.DOTALL)
_LONGEST_VALUE, _LONGEST_NAME = 48, 240  # File systems allow 255 bytes.


@dataclass(frozen=True)
class Run:
    """One combination of the varied values, with one seed."""

    config: Config
    overrides: Sequence[str]
    shipped_base: str | None  # the shipped config that its config is, or extends

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def ranks(self) -> int:
        return ranks_to_start(self.config)

    def config_text(self) -> str:
        """Returns a config file for this run, on which later edits of the user's files have no effect.

        It states only the keys that the user has stated, because a run that starts from a checkpoint takes
        the others from there.
        """
        settings, provenance = self.config.model_dump(mode="json"), self.config.provenance
        for key in dotted(settings).keys() & provenance.unstated.keys():
            section, _, name = key.partition(".")
            if key in provenance.derived:
                settings[section][name] = None
            else:
                del settings[section][name]
        return yaml_text.dump({"extends": self.shipped_base} | settings)


def plan_runs(
    config: str, out: Path, overrides: Sequence[str], varied: Sequence[str], seeds: int | None
) -> list[Run]:
    """Returns every combination with the first seed, then with the second, and so on.

    The first combination whose config has a mistake raises `UserError`.
    """
    axes = [_axis(text) for text in varied]
    _check_keys([key for axis in axes for key in axis[0]], overrides, seeds)
    shipped = [Path(file.path).stem for file in read_chain(config) if file.is_shipped]
    choices = [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*axes)]
    bases = [_checked(config, overrides, choice) for choice in choices]
    runs = []
    for offset in range(seeds or 1):
        for choice, base in zip(choices, bases, strict=True):
            seed = base.run.seed + offset
            name = _name(choice, seed)
            words = [*overrides, *_words(choice | {_SEED: str(seed), "run.dir": str(out / name)})]
            if base.checkpoint.mirror:
                words.append(f"checkpoint.mirror={base.checkpoint.mirror}/{name}")
            runs.append(Run(load_config(config, words), words, shipped[-1] if shipped else None))
    if twice := _repeated([run.name for run in runs]):
        raise UserError(f"--vary lists the same value twice, which gives two runs named {twice}")
    return runs


def _axis(text: str) -> list[Choice]:
    """Parses one `--vary`, such as `optimizer.lr=1e-2,2e-2` or `model.layers,model.hidden=4:64,16:32`."""
    names, equals, values = text.partition("=")
    keys = [key.strip() for key in names.split(",")]
    if not equals or not all(keys):
        raise UserError(f"--vary {text} must look like KEY=A,B or KEY1,KEY2=A1:A2,B1:B2")
    if twice := _repeated(keys):
        raise UserError(f"--vary {text} names {twice} twice")
    axis = []
    for entry in _split(values, ","):
        parts = _split(entry, ":") if len(keys) > 1 else [entry]
        if not all(parts):
            raise UserError(f"--vary {text} has an empty value; for no value, write null")
        if len(parts) != len(keys):
            hint = "; put a value that holds a colon in quotes, as in 'KEY1,KEY2=\"builtin:hops\":4'"
            raise UserError(
                f"--vary {names} has {len(keys)} keys, but {entry} has {len(parts)} value(s)"
                + hint * (len(parts) > len(keys))
            )
        axis.append(dict(zip(keys, parts, strict=True)))
    return axis


def _split(text: str, separator: str) -> list[str]:
    """Splits at each separator that is outside brackets, braces and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == separator and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _check_keys(varied: Sequence[str], overrides: Sequence[str], seeds: int | None) -> None:
    fixed = [word.partition("=")[0] for word in overrides]
    if "run.dir" in (*varied, *fixed):
        raise UserError("a sweep sets run.dir itself; give the folder for all its runs with --out")
    if twice := _repeated(varied):
        raise UserError(f"{twice} is in two --vary arguments; list all its values in one")
    if both := [key for key in varied if key in fixed]:
        raise UserError(f"{both[0]} is both set and varied; leave out one of the two")
    if seeds and _SEED in varied:
        raise UserError(f"give either --seeds or --vary {_SEED}")


def _checked(config: str, overrides: Sequence[str], choice: Choice) -> Config:
    try:
        with blaming(f"with {' '.join(_words(choice)) or config}"):
            loaded = load_config(config, [*overrides, *_words(choice)])
            ranks_to_start(loaded)
    except UserError as error:
        for word in overrides:
            key, _, value = word.partition("=")
            if key in str(error) and len(_split(value, ",")) > 1:
                raise UserError(f"{error}; for one run with each value, write --vary {word}") from None
        raise
    return loaded


def _words(choice: Choice) -> list[str]:
    return [f"{key}={text}" for key, text in choice.items()]


def _repeated(names: Sequence[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _name(choice: Choice, seed: int) -> str:
    """Names a run's folder. Neither the order of the keys nor the spelling of a number changes the name."""
    parts = [
        f"{_safe(key, _LONGEST_NAME)}={_safe(_spelt(yaml_text.parse_value(text, key)), _LONGEST_VALUE)}"
        for key, text in sorted(choice.items())
        if key != _SEED
    ]
    name = ",".join(parts)
    if len(name) > _LONGEST_NAME - 32:
        name = f"{name[: _LONGEST_NAME - 40]}-{_digest(name)}"
    return f"{name},seed={seed}".lstrip(",")


def _spelt(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _safe(text: str, longest: int) -> str:
    """Returns the text if it suits a file name. Otherwise a digest keeps it apart from similar texts."""
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "-", text)
    if plain == text and len(text) <= longest:
        return text
    return f"{plain[-longest:].strip('-.')}-{_digest(text)}".lstrip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
