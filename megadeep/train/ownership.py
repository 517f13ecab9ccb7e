"""Decides which run owns a run folder and a mirror. Nothing here changes a file."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from megadeep.checkpoint import upgrade
from megadeep.checkpoint.files import named_failure
from megadeep.checkpoint.identity import MIRROR_FILE, RUN_FILE, Identity, is_same_folder
from megadeep.checkpoint.mirror import LOGS, MirrorRecord
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import Url, read_or_empty
from megadeep.config.loading import dotted, value_at
from megadeep.config.whole import Config
from megadeep.errors import ReportedError, UserError, blaming
from megadeep.train.changes import shapes_the_run


def identity_of(folder: Path) -> Identity:
    """Returns the identity of the run that would train in this folder: a stored, copied or new one."""
    if (found := _stored_identity(folder)) is None:
        if logs := [name for name in (*LOGS, "layers.jsonl") if (folder / name).is_file()]:
            raise UserError(f"run.dir={folder} holds a {logs[0]} that is not megadeep's; name another folder")
        store = Store(folder)
        newest = next(filter(None, map(store.inventory, store.steps())), None)
        return Identity.new(folder, inherited=(newest.run_id,) if newest else ())
    return found.copied_to(folder) if _lives_elsewhere(found, folder) else found.moved_to(folder)


def refuse_shared_checkpoints(folder: Path, saved_in: str) -> None:
    """Refuses a `checkpoints/` folder that another run shares, as through a symbolic link.

    `saved_in` is the run folder that wrote the checkpoint from which `folder` would resume.
    """
    here = Store(folder).folder
    if not is_same_folder(folder, saved_in) and is_same_folder(here, Store(Path(saved_in)).folder):
        raise UserError(f"{here} is also the checkpoints folder of the run in {saved_in}; give each its own")


def check_mirror_place(config: Config) -> None:
    """Refuses a mirror that cannot be opened, or that would share files with the run folder."""
    assert config.checkpoint.mirror is not None
    url, folder = Url(config.checkpoint.mirror), Path(config.run.dir)
    with blaming("checkpoint.mirror"):
        url.check_protocol()
        if url.on_disk:
            place = Path(url.text.rpartition("://")[2])
            if files := [each for each in (place, *place.parents) if os.path.isfile(each)]:
                raise UserError(f"{files[0]} is a file, not a folder")
            if is_same_folder(place, folder):
                raise UserError("it is the run folder itself; give another run.dir, or set it to null")
            if is_same_folder(Store(place).folder, Store(folder).folder):
                raise UserError(f"its checkpoints folder is the run's own, {Store(folder).folder}")


def owner_of_mirror(
    config: Config, own: Identity, step: int | None, record: MirrorRecord, ahead: int
) -> Identity:
    """Returns the identity under which this job may use an existing mirror, or refuses another run's mirror.

    `step` is the newest step in the run folder. `ahead` is the newest step in the mirror, or -1.
    """
    theirs, folder = record.identity, Path(config.run.dir)
    same_place = is_same_folder(theirs.place, folder)
    if own.id == theirs.id:
        if same_place:
            return theirs
        if own.places[: len(theirs.places)] == theirs.places and (step is None or step >= ahead):
            return own
        raise UserError(
            f"checkpoint.mirror={config.checkpoint.mirror} belongs to this run's copy in {theirs.place}, "
            f"which has trained further since {folder} was copied. To resume from the mirror, copy its "
            f"{MIRROR_FILE} into an empty run.dir. To resume from this folder, name another mirror or set "
            "it to null"
        )
    same_command = record.run_dir == config.provenance.run_dir and not _lives_elsewhere(theirs, folder)
    if step is None and (same_place or same_command):
        return theirs.moved_to(folder) if ahead >= 0 else own
    way = f"give run.dir={theirs.place}, or copy the mirror's {MIRROR_FILE} into an empty run.dir"
    raise UserError(
        f"checkpoint.mirror={config.checkpoint.mirror} belongs to another run, the one in {theirs.place}. "
        f"Name another mirror, or set it to null. To resume that run, "
        + (f"move {folder} out of the way" if same_place else way)
    )


def refuse_another_command(config: Config, given: dict[str, Any], known: list[dict[str, Any]]) -> None:
    """Refuses to resume an empty folder from a mirror unless its settings match one of the `known` sets."""
    now = _experiment(given)
    differences = [
        [f"{key}={json.dumps(was)}" for key, was in each.items() if _differ(was, now.get(key, was))]
        for each in map(_experiment, filter(None, known))
    ]
    if differences and all(differences):
        refuse_as_another_run(config, differences[0][0])


def refuse_as_another_run(config: Config, difference: str) -> NoReturn:
    raise UserError(
        f"checkpoint.mirror={config.checkpoint.mirror} belongs to another run, which has {difference}. "
        "Name another mirror, or set it to null. To resume that run with new settings, copy the mirror's "
        f"{MIRROR_FILE} into {config.run.dir}"
    )


def is_known(folder: Path, identity: Identity) -> bool:
    """Whether the identity that is stored in the folder is this one."""
    return (found := _stored_identity(folder)) is not None and found.id == identity.id


def _experiment(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings and phases that distinguish one experiment from another."""

    def shaping(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if shapes_the_run(key)}

    phases = [
        {key: value for key, value in phase.items() if value is not None} | {"set": shaping(phase["set"])}
        for phase in settings.get("phases", ())
    ]
    return shaping(dotted(settings)) | {"phases": [phase for phase in phases if phase["set"]]}


def _differ(first: Any, second: Any) -> bool:
    """Whether two values differ, ignoring the folders of absolute paths, which vary between machines."""
    names = (re.sub(r'"/[^"]*/', '"', json.dumps(each, sort_keys=True)) for each in (first, second))
    return first != second and next(names) != next(names)


def _stored_identity(folder: Path) -> Identity | None:
    try:
        with named_failure("read", folder):
            if content := read_or_empty(folder, name := RUN_FILE):
                return Identity.model_validate_json(content)
            if not (content := read_or_empty(folder, name := MIRROR_FILE)):
                return upgrade.identity(partial(read_or_empty, folder))
        record = MirrorRecord.model_validate_json(content)  # The folder was fetched from a mirror.
    except ValidationError:
        raise UserError(f"{folder / name} is damaged, or is not megadeep's; move it away") from None
    if is_same_folder(folder, str(value_at(record.settings, "checkpoint.mirror")).rpartition("://")[2]):
        raise UserError(f"run.dir={folder} is the mirror of the run in {record.identity.place}; name another")
    return record.identity


def _lives_elsewhere(identity: Identity, folder: Path) -> bool:
    """Whether the run still exists in the folder where it last trained, so that `folder` is a copy."""
    place = Path(identity.place)
    if os.path.isdir(place) and not is_same_folder(place, folder):
        with suppress(ReportedError):
            return is_known(place, identity)
    return False
