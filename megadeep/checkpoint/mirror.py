"""A run folder's copy in another store. A checkpoint there is whole once it has its manifest."""

import json
import re
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from megadeep.checkpoint.manifest import MANIFEST
from megadeep.checkpoint.url import Url

RUN_ID = "mirror-id"
_LOGS = ("config.yaml", "metrics.jsonl", "events.jsonl")
_IN_CHECKPOINT = re.compile(r"step-([0-9]{8,})/([^/]+)")


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


class Mirror:
    """Its methods wait for the store, and can be repeated after a failure."""

    def __init__(self, url: Url) -> None:
        self.url = url

    def path(self, step: int) -> Url:
        return self.url / "checkpoints" / folder_name(step)

    def steps(self) -> list[int]:
        """Those that are whole, newest first."""
        return sorted((step for step, name in self._files() if name == MANIFEST), reverse=True)

    def run_id(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.url / RUN_ID).read_bytes()
        return None

    def withdraw(self, step: int) -> None:
        """The manifest goes first, so that a kill leaves nothing that looks whole."""
        (self.path(step) / MANIFEST).remove()
        self.path(step).remove()

    def commit(self, folder: Path, step: int, manifest: bytes) -> None:
        """Uploads whichever files of the checkpoint in `folder` are not there yet, and then its manifest."""
        sizes = self.path(step).sizes()
        for name, record in json.loads(manifest)["files"].items():
            if sizes.get(name) != record["size"]:
                (self.path(step) / name).upload(folder / name)
        _write(self.path(step) / MANIFEST, manifest)

    def prune(self, wanted: Collection[int]) -> None:
        """Removes all other checkpoints, and what is left of unfinished ones."""
        for step in sorted({step for step, _ in self._files()} - set(wanted)):
            self.withdraw(step)

    def upload_logs(self, run_folder: Path) -> None:
        for name in (RUN_ID, *_LOGS):
            with suppress(FileNotFoundError):
                _write(self.url / name, (run_folder / name).read_bytes())  # The run may be appending to it.

    def download_logs(self, run_folder: Path) -> None:
        for name in _LOGS[1:]:
            with suppress(FileNotFoundError):
                (run_folder / name).write_bytes((self.url / name).read_bytes())

    def _files(self) -> list[tuple[int, str]]:
        matches = map(_IN_CHECKPOINT.fullmatch, (self.url / "checkpoints").sizes())
        return [(int(match[1]), match[2]) for match in matches if match]


def _write(url: Url, content: bytes) -> None:
    with tempfile.NamedTemporaryFile(prefix="megadeep-") as file:
        file.write(content)
        file.flush()
        url.upload(Path(file.name))
