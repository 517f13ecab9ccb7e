"""Reads and writes a mirror: a copy of a run's checkpoints in another store.

Its `mirror.json` says which run owns it, and lists each file by name.
"""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from megadeep.checkpoint import upgrade
from megadeep.checkpoint.identity import MIRROR_FILE, RUN_FILE, Identity
from megadeep.checkpoint.manifest import MANIFEST, Inventory, folder_name, inventory
from megadeep.checkpoint.url import StoreError, Url, read_or_empty
from megadeep.errors import UserError

LOGS = ("metrics.jsonl", "events.jsonl")
_CONFIG = "config.yaml"
_IN_CHECKPOINT = re.compile(r"step-([0-9]{8,})/(.+)")

Listing = dict[int, dict[str, int]]  # the sizes of the files in each step's folder


class MirrorRecord(BaseModel):
    """The content of `mirror.json`."""

    identity: Identity
    job: str = ""
    """The id of the job that writes to the mirror. An earlier job stops when it sees this change."""
    run_dir: str
    """`run.dir`, exactly as that job was given it."""
    settings: dict[str, Any]
    """The settings that that job was given."""
    checkpoints: dict[int, Inventory] = {}
    """The checkpoints by step. Each is listed before its upload begins, and until it is fully removed."""
    undone: set[int] = set()
    """The steps that a rollback has undone. They are never loaded, even if they cannot be removed."""

    def whole(self, listing: Listing) -> list[int]:
        """Returns the steps whose files are all there and that are not undone, newest first."""
        complete = (
            step
            for step, copy in self.checkpoints.items()
            if copy.files.items() <= listing.get(step, {}).items()
        )
        return sorted(set(complete) - self.undone, reverse=True)


class Mirror:
    """Gives access to a mirror's files. Its methods block on the store, and are safe to retry."""

    def __init__(self, url: Url) -> None:
        self.url = url

    def path(self, step: int) -> Url:
        return self.url / "checkpoints" / folder_name(step)

    def listing(self) -> Listing:
        found: Listing = {}
        for name, size in (self.url / "checkpoints").sizes().items():
            if match := _IN_CHECKPOINT.fullmatch(name):
                found.setdefault(int(match[1]), {})[match[2]] = size
        return found

    def steps(self) -> list[int]:
        """Returns the steps that have a manifest and are not undone, newest first."""
        record = self._stored_record()
        steps = {step for step, files in self.listing().items() if MANIFEST in files}
        return sorted(steps - (record.undone if record else set()), reverse=True)

    def record(self) -> MirrorRecord | None:
        """Returns the mirror's record, or None if it is unused. Refuses a place that holds others' files."""
        if held := next((name for name in (RUN_FILE, ".lock") if (self.url / name).is_file()), None):
            raise UserError(f"checkpoint.mirror={self.url} is a run folder, as it holds {held}; name another")
        if record := self._stored_record():
            return record
        if upgraded := upgrade.mirror_record(partial(read_or_empty, self.url), self._inventories):
            return MirrorRecord.model_validate(upgraded)
        in_the_way = [name for name in (_CONFIG, *LOGS) if (self.url / name).is_file()]
        if in_the_way := in_the_way or [f"checkpoints/{folder_name(step)}" for step in self.listing()]:
            raise UserError(
                f"checkpoint.mirror={self.url} already holds {in_the_way[0]}, but is not a mirror; name an "
                "empty place. To start from the checkpoints there, give it as train.branch_from"
            )
        return None

    def job(self) -> str | None:
        """Returns the id of the job that wrote to the mirror last, or None if the mirror has been emptied."""
        return record.job if (record := self._stored_record()) else None

    def write_record(self, record: MirrorRecord) -> None:
        (self.url / MIRROR_FILE).write_bytes(record.model_dump_json().encode())

    def upload(self, folder: Path, step: int, files: dict[str, int]) -> None:
        """Uploads each of a checkpoint's `files` that is missing from the mirror or has the wrong size."""
        there = self.path(step).sizes()
        for name, size in files.items():
            if there.get(name) != size:
                (self.path(step) / name).upload(folder / name)

    def remove(self, step: int, names: Collection[str]) -> None:
        """Removes a checkpoint's files. The manifest goes first, so a partial copy never looks complete."""
        for name in sorted(names, key=lambda name: name != MANIFEST):
            (self.path(step) / name).remove()
        if left := self.path(step).sizes().keys() & names:  # Some stores refuse without saying so.
            raise StoreError(f"cannot remove {self.path(step) / min(left)}: it is still there")
        self.path(step).remove_if_empty()

    def upload_logs(self, run_folder: Path) -> None:
        for name in (_CONFIG, *LOGS):
            if content := read_or_empty(run_folder, name):  # Read at once, as the run may be appending.
                (self.url / name).write_bytes(content)

    def _stored_record(self) -> MirrorRecord | None:
        content = read_or_empty(self.url, MIRROR_FILE)
        try:
            return MirrorRecord.model_validate_json(content) if content else None
        except ValidationError:
            raise UserError(f"{self.url / MIRROR_FILE} is damaged, or is not megadeep's") from None

    def _inventories(self) -> dict[int, Any]:
        found = {
            step: inventory(self.path(step)) for step, files in self.listing().items() if MANIFEST in files
        }
        return {step: each for step, each in found.items() if each}
