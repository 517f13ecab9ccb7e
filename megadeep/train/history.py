"""The settings that a start trains with: what it was given, in the light of what the run was given before."""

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
    """`saved` is the checkpoint that the start loads. It `resumes` if that is the run's own."""
    before = saved.history if saved else History()
    defaults, progress = _defaults_of(saved, weights_only), saved.progress if saved else Progress()
    if weights_only:
        before, progress = History(), Progress()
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
    # A stranger's checkpoint must not bring a class to import, or a place to write to.
    taken = ("model.",) if weights_only else ("model.", "optimizer.", "data.seq_len", "train.global_batch")
    defaults = {
        key: value
        for key, value in saved.history.defaults.items()
        if (key.startswith(taken) and not key.endswith("_class"))
        or (key == "train.steps" and not weights_only)
    }
    if not saved.step:  # The warm-up follows from the run's length, which may be known only now.
        defaults.pop("optimizer.warmup_steps", None)
    return defaults


def _overrides(config: Config, before: History, progress: Progress) -> dict[str, Override]:
    """Each override, with the point of the run from which it has had its value."""
    now = config.sections()

    def is_as_before(key: str) -> bool:
        return value_at(before.given, key, absent=value_at(now, key)) == value_at(now, key)

    # One that is no longer typed stays on record while a file gives its value, as the run's config.yaml does.
    found = {key: override for key, override in before.overrides.items() if is_as_before(key)}
    for key, typed in config.provenance.overrides.items():
        earlier = before.overrides.get(key) or before.overrides.get(setting_of(key))
        if earlier and (is_as_before(key) or (earlier.typed == typed and typed is not None)):
            found[key] = earlier.model_copy(update={"typed": typed})
        else:
            found[key] = Override(typed=typed, step=progress.step, tokens_read=progress.tokens_read)
    return found


def _laid_over_phases(config: Config, overrides: dict[str, Override]) -> Config:
    """An override beats the phases that had begun when it was first given."""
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
    """The number in `phases` of the last one that has changed the key, up to the `present` one."""
    return max(n for n in range(present) if _at(configs[n], key) != _at(configs[n + 1], key))


def _refuse_idle_edits(config: Config, before: History, progress: Progress) -> None:
    """Refuses a value that is new in the user's files, and that no further step would train with."""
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
                    f"since. Change it there, or give {key}={json.dumps(value)} on the command line"
                )


def _origin(config: Config) -> list[str]:
    """The starting weights under each name that would stay the same if the run or the command moved."""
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
    """The starting weights under the name that they keep wherever they are moved."""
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
        f"there. Give another run.dir for a new run, or {key}=null to go on"
    )


def _at(config: Config, key: str) -> Any:
    return value_at({(name := key.partition(".")[0]): getattr(config, name).model_dump(mode="json")}, key)
