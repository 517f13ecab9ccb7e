"""Works out a job's settings from its config and from the earlier settings that its checkpoint records."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from megadeep.checkpoint.manifest import History, Manifest, Override, Progress
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.config.effects import refuse_without_effect
from megadeep.config.loading import dotted, phase_configs, setting_of, unstated_keys, value_at, with_values
from megadeep.config.programme import phases_begun
from megadeep.config.whole import Config
from megadeep.errors import ReportedError, UserError

# Files may move, and a rollback into an earlier phase would need them in their new place.
_PATHS = ("data.train", "data.valid", "data.tokenizer", "data.chat_template")
_ORIGINS = ("init_from", "branch_from")


class Settled(NamedTuple):
    config: Config  # with all its phases
    history: History  # for this start's checkpoints
    notes: list[str]  # for the log


def settle(config: Config, saved: Manifest | None, weights_only: bool, resumes: bool) -> Settled:
    """Returns the config to train with, after applying the run's stored defaults and its overrides.

    `saved` is the checkpoint that the job loads. `resumes` is true if that checkpoint is the run's own.
    """
    before = saved.history if saved else History()
    defaults, progress = _defaults_of(saved, weights_only), saved.progress if saved else Progress()
    if weights_only:
        before, progress = History(), Progress()
        if saved and config.train.init_partial and config.model.hidden != saved.spec.config.hidden:
            defaults = {}  # They were derived for another width.
    unstated, today = unstated_keys(config), dotted(config.sections())
    kept = {key: value for key, value in defaults.items() if key in unstated}
    moved = [f"{key}={json.dumps(value)}" for key, value in kept.items() if value != today[key]]
    notes = [
        f"kept from the checkpoint, though a new run would get other defaults: {' '.join(moved)}"
    ] * bool(moved)
    config = with_values(config, kept) if moved else config

    given, overrides = config.model_dump(mode="json"), _overrides(config, before, progress)
    origin = _origin(config)
    if resumes:
        _refuse_another_origin(config, origin, before)
        _refuse_idle_edits(config, before, progress)
    elif saved is not None:
        origin.append(_by_id(config, saved.checkpoint_id))
    derived = config.provenance.derived - {"train.micro_batch"}  # It is part of the layout.
    history = History(
        given=given,
        overrides=overrides,
        defaults={key: value_at(given, key) for key in derived} | defaults,
        origin=sorted({*origin, *(before.origin if resumes else ())}),
    )
    config = _laid_over_phases(config, overrides)
    return Settled(config, history, notes + list(_replaced_overrides(config, progress)))


def _defaults_of(saved: Manifest | None, weights_only: bool) -> dict[str, Any]:
    if saved is None:
        return {}
    # A checkpoint may be untrusted, so take no class to import and no path to write to from it.
    taken = ("model.",) if weights_only else ("model.", "optimizer.", "data.seq_len", "train.global_batch")
    defaults = {
        key: value
        for key, value in saved.history.defaults.items()
        if (
            key.startswith(taken)
            and not key.endswith("_class")
            and not (isinstance(value, str) and ":" in value)
        )
        or (key == "train.steps" and not weights_only)
    }
    if not saved.step:  # The warm-up follows from the run's length, which may be known only now.
        defaults.pop("optimizer.warmup_steps", None)
    return defaults


def _overrides(config: Config, before: History, progress: Progress) -> dict[str, Override]:
    """Returns each command-line override, with the step at which it first had its current value."""
    now = config.sections()

    def is_as_before(key: str) -> bool:
        return value_at(before.given, key, absent=value_at(now, key)) == value_at(now, key)

    # Remember a dropped override as long as a file, such as the run's config.yaml, gives the same value.
    found = {key: override for key, override in before.overrides.items() if is_as_before(key)}
    for key, typed in config.provenance.overrides.items():
        earlier = before.overrides.get(key) or before.overrides.get(setting_of(key))
        if earlier and (is_as_before(key) or (earlier.typed == typed and typed is not None)):
            found[key] = earlier.model_copy(update={"typed": typed})
        else:
            found[key] = Override(typed=typed, step=progress.step, tokens_read=progress.tokens_read)
    return found


def _laid_over_phases(config: Config, overrides: dict[str, Override]) -> Config:
    """Writes each override into the phases that had already begun when it was first given."""
    for key in config.provenance.overrides:
        begun, value = phases_begun(config, overrides[key].step, overrides[key].tokens_read), _at(config, key)
        if begun and _at(phase_configs(config)[begun], key) != value:
            numbers = [number for number in range(begun - 1) if key in config.phases[number].set]
            config = with_values(config, {f"phases.{n}.set.{key}": value for n in (*numbers, begun - 1)})
    return config


def _replaced_overrides(config: Config, progress: Progress) -> Iterator[str]:
    configs, begun = phase_configs(config), phases_begun(config, progress.step, progress.tokens_read)
    for key in config.provenance.overrides:
        others = (n for n in range(begun, len(configs)) if _at(configs[n], key) != _at(config, key))
        if (number := next(others, None)) is not None:
            number = _setter(configs, key, number)
            start = config.phases[number].start
            yield f"the override of {key} holds until phases.{number} ({start}), which sets it again"


def _setter(configs: Sequence[Config], key: str, present: int) -> int:
    """Returns the index in `phases` of the last phase that changed `key`, up to the `present` phase."""
    return max(n for n in range(present) if _at(configs[n], key) != _at(configs[n + 1], key))


def _refuse_idle_edits(config: Config, before: History, progress: Progress) -> None:
    """Refuses an edit of the config file that no remaining step would use."""
    if not before.given:
        return
    configs, begun = phase_configs(config), phases_begun(config, progress.step, progress.tokens_read)
    layers = [dotted(config.sections()), *(phase.set for phase in config.phases[:begun])]
    earlier = [dotted(before.given), *(phase["set"] for phase in before.given.get("phases", ()))]
    unstated, overridden = unstated_keys(config), {*before.overrides, *config.provenance.overrides}
    for number, layer in enumerate(layers):
        for key, value in layer.items():
            is_new = not any(key in each and each[key] == value for each in earlier)
            if not is_new or key not in earlier[0] or key in overridden or (key in unstated and not number):
                continue
            refuse_without_effect(key, configs[begun:])
            if key not in _PATHS and _at(configs[number], key) != _at(configs[begun], key):
                setter = _setter(configs, key, begun)
                raise UserError(
                    f"the new value of {key} would apply to no step, as phases.{setter} has set that key "
                    f"again. Change it there, or give {key}={json.dumps(value)} on the command line"
                )


def _origin(config: Config) -> list[str]:
    """Returns several spellings of the path in `init_from` or `branch_from`.

    A resume recognises the run's origin by any of them, so one still matches after a folder is moved.
    """
    return [
        f"{kind} {spelling}"
        for kind in _ORIGINS
        if (path := getattr(config.train, kind))
        for spelling in (
            path,
            os.path.relpath(path, config.run.dir),
            config.provenance.overrides.get(f"train.{kind}", path),
        )
    ]


def _by_id(config: Config, checkpoint_id: str) -> str:
    """Names the run's origin by its checkpoint's id, which stays the same if the checkpoint moves."""
    return f"{'init_from' if config.train.init_from else 'branch_from'} id {checkpoint_id}"


def _refuse_another_origin(config: Config, origin: list[str], before: History) -> None:
    if not origin or set(origin) & set(before.origin):
        return
    key = "train.init_from" if config.train.init_from else "train.branch_from"
    with suppress(ReportedError):
        named = Checkpoint(candidates(_at(config, key))[0])
        if _by_id(config, named.manifest.checkpoint_id) in before.origin:
            return
    holder = f"run.dir={config.run.dir}" + ", or its mirror," * bool(config.checkpoint.mirror)
    raise UserError(
        f"{key}={_at(config, key)} would have no effect, as {holder} holds a run that did not start from "
        f"there. Give another run.dir to start a new run, or {key}=null to resume this one"
    )


def _at(config: Config, key: str) -> Any:
    return value_at({(name := key.partition(".")[0]): getattr(config, name).model_dump(mode="json")}, key)
