"""From scripts, flags and a DeepSpeed config to a checked config."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from megadeep.checkpoint.run_config import load_config
from megadeep.config import yaml_text
from megadeep.config.loading import phase_configs, resolve_config, sections, value_at
from megadeep.config.programme import programme
from megadeep.config.ranks import ranks_to_start
from megadeep.config.whole import Config
from megadeep.errors import UserError, blaming
from megadeep.migrate.ds_config.keys import Keys
from megadeep.migrate.ds_config.settings import cosine_rates, translate_alone, translate_beside_flags
from megadeep.migrate.files import read_text
from megadeep.migrate.megatron.command import split, training_command
from megadeep.migrate.megatron.flags import Flags
from megadeep.migrate.megatron.settings import translate_flags
from megadeep.migrate.shell.script import Script
from megadeep.migrate.translation import Translation
from megadeep.migrate.unknown import shown
from megadeep.text import printable

DEFAULT_BASE = "tiny"
_DEEPSPEED_KEY = re.compile(r'"(zero_optimization|train_(micro_)?batch_size\w*|bf16|fp16|scheduler)"\s*:')


def migrate(
    paths: Sequence[str],
    words: Sequence[str] = (),
    *,
    variables: Mapping[str, str] | None = None,
    ranks: int | None = None,
    base: str | None = None,
    accepts: bool = False,
) -> tuple[str, Translation]:
    """Returns the YAML text, and the account of it. `words` are flags, which follow the scripts' own."""
    result, script = Translation(), Script(variables or {})
    texts = {path: read_text(path) for path in paths}
    configs = [Keys(text, path) for path, text in texts.items() if _is_json(path, text)]
    scripts = [path for path, text in texts.items() if not _is_json(path, text)]
    if len(configs) > 1:
        raise UserError(f"{configs[0].source} and {configs[1].source} are both DeepSpeed configs; give one")
    for path in scripts:
        script.read(path, texts[path])
    for name in (name for name in variables or {} if not script.words.has_read(name)):
        result.remark(f"--var {name}", "no script reads it")

    if scripts or words:
        if base:
            raise UserError(
                "--base is for a DeepSpeed config alone; Megatron-LM's flags describe the whole run"
            )
        command = training_command(script, ", ".join(scripts), result) if scripts else split(list(words))
        with _explained_by(result.remarks.copy()):
            flags = Flags([command.flags, words if scripts else ()], result, complete=not script.unread)
            translate_flags(flags, command.program, ranks or command.ranks, result)
        if keys := _deepspeed_config(flags["--deepspeed-config"], configs, script):
            translate_beside_flags(keys, result)
        flags.finish()
        head: dict[str, Any] = {}
    elif configs:
        if base is None:
            result.remark(
                f"extends: {DEFAULT_BASE}", "DeepSpeed's config has no model or data; name yours with --base"
            )
        _laid_over(configs[0], base or DEFAULT_BASE, (), ranks, result)
        head = {"extends": os.path.abspath(base) if base and os.path.isfile(base) else base or DEFAULT_BASE}
    else:
        raise UserError("give a launch script or a DeepSpeed config, or Megatron-LM's flags after --")

    if result.differences and not accepts:
        raise UserError(result.refusal())
    nested = result.nested()
    settings = head | {name: nested[name] for name in (*sections(), "phases") if name in nested}
    if not head:
        with blaming("the flags give no valid config"):
            _check(resolve_config(settings | {"run": {"dir": "."} | settings["run"]}, ()))
    comments = [f"Migrated from {', '.join(paths) or 'a command line'}."]
    comments += [f"Differs: {each}" for each in result.differences]
    header = "".join(f"# {shown(printable(each), 1000)}\n" for each in comments)
    return header + yaml_text.dump(settings), result


def load_with_deepspeed_config(
    name: str, overrides: Sequence[str], path: str, launched_ranks: int | None, accepts: bool
) -> tuple[Config, Translation]:
    """The config `name` with a DeepSpeed config laid over it, and the overrides over both."""
    result = Translation()
    config = _laid_over(Keys(read_text(path), path), name, overrides, launched_ranks or 0, result)
    if result.differences and not accepts:
        raise UserError(f"{path}: {result.refusal()}")
    return config, result


@contextmanager
def pointing_to_migrate(path: str) -> Iterator[None]:
    """Replaces the error of a config that fails to load, if that file is DeepSpeed's or Megatron-LM's."""
    try:
        yield
    except UserError as error:
        with suppress(UserError):
            text = read_text(path) if os.path.isfile(path) else ""
            if _DEEPSPEED_KEY.search(text):
                error.args = (
                    f"{path} is a DeepSpeed config, which has no model or data. Apply it with `megadeep "
                    f"train CONFIG --deepspeed_config {path}`, or convert it with `megadeep migrate {path}`",
                )
            elif re.search(r"^[^#\n]*--(num-layers|hidden-size)\b", text, re.MULTILINE):
                error.args = (f"{path} has Megatron-LM's flags; convert it with `megadeep migrate {path}`",)
        raise


@contextmanager
def _explained_by(remarks: list[str]) -> Iterator[None]:
    """What was noted while reading a script may be why a flag is missing."""
    try:
        yield
    except UserError as error:
        error.args = ("\n".join([str(error), *(f"Note: {remark}" for remark in remarks)]),)
        raise


def _is_json(path: str, text: str) -> bool:
    return path.lower().endswith("json") or re.match(r'\s*\{\s*("|$)', text) is not None


def _laid_over(
    keys: Keys, base: str, overrides: Sequence[str], ranks: int | None, result: Translation
) -> Config:
    """`ranks` is 0 for as few as the layout needs, and None if it is not known."""
    typed = {override.partition("=")[0] for override in overrides}
    if "optimizer.schedule=constant" in overrides:
        typed |= {"optimizer.min_lr", "optimizer.decay_steps"}
    if "train.tokens" in typed:
        typed |= {"train.steps", "optimizer.decay_steps"}

    def loaded() -> Config:
        own = [f"{key}={json.dumps(value)}" for key, value in result.settings.items() if key not in typed]
        with blaming(f"{base} with {keys.source}"):
            return load_config(base, [*own, *overrides])

    def data_ranks() -> int | None:
        parallel = loaded().parallel
        if parallel.data or ranks == 0:
            return parallel.data or parallel.expert
        return ranks and max(1, ranks // parallel.layout(data=1).ranks)

    translate_alone(keys, result, data_ranks)
    result.settings |= cosine_rates(keys, loaded().optimizer.lr)
    keys.finish(result, "the other keys leave it nothing to do")
    config = loaded()
    first = config.sections()
    for number, later in enumerate(each.sections() for each in phase_configs(config)):
        if changed := [key for key in result.settings if value_at(later, key) != value_at(first, key)]:
            result.remark(f"phases.{number - 1}", f"from there on, the config's {', '.join(changed)} holds")
            break
    if ranks is None:
        with blaming(f"{base} with {keys.source}"):
            _check(config)
    return config


def _check(config: Config) -> None:
    """What `plan` and `train` would find only after loading."""
    programme(config)
    ranks_to_start(config)


def _deepspeed_config(named: str | None, given: list[Keys], script: Script) -> Keys | None:
    if given or not named:
        return given[0] if given else None
    if (text := script.text_of(named)) is None:
        raise UserError(
            f"--deepspeed_config names {shown(named)}, which is not here; give it as a further FILE"
        )
    return Keys(text, shown(named))
