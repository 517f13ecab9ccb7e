"""Writes a dataset's files in a hidden folder, and moves them into place once all are complete."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megadeep.data.indexed.files import DatasetFiles
from megadeep.errors import RunError, UserError


def check_destination(files: DatasetFiles, inputs: Sequence[str], *, overwrite: bool) -> None:
    if os.path.basename(files.prefix) in ("", ".", ".."):
        example = os.path.join(files.prefix, "corpus")
        raise UserError(f"--out {files.prefix!r} is a folder; give a prefix, such as {example}")
    real_inputs = {os.path.realpath(path) for path in inputs}
    for path in filter(os.path.lexists, files.all):
        if os.path.realpath(path) in real_inputs:
            raise UserError(f"{path} is an input, and would be replaced by the output; choose another --out")
        if os.path.isdir(path):
            raise UserError(f"{path} is a folder; choose another --out")
        if path == files.tokenizer and not os.path.lexists(files.meta):
            raise UserError(f"{path} exists and is not the copy that `prepare` makes; choose another --out")
        if not overwrite:
            raise UserError(f"{path} exists; choose another --out, or replace it with --overwrite")


@contextmanager
def staged(files: DatasetFiles, *, overwrite: bool) -> Iterator[DatasetFiles]:
    """Yields names to write to. If the block succeeds they become `files`; if not, nothing is left."""
    folder = os.path.dirname(os.path.abspath(files.prefix))
    try:
        # On the destination's file system, so that publishing is a rename.
        stage = tempfile.TemporaryDirectory(prefix=".megadeep-partial-", dir=_nearest_existing(folder))
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        with stage:
            drafts = DatasetFiles(os.path.join(stage.name, os.path.basename(files.prefix)))
            yield drafts
            check_destination(files, (), overwrite=overwrite)
            os.makedirs(folder, exist_ok=True)
            _publish(drafts, files)
    except OSError as error:
        raise RunError(f"cannot write {files.bin}: {error.strerror or error}") from None


def _nearest_existing(folder: str) -> str:
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return folder


def _publish(drafts: DatasetFiles, files: DatasetFiles) -> None:
    for path in filter(os.path.exists, drafts.all):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    # The old index goes first and the new one comes last, so no reader pairs old files with new.
    for path in filter(os.path.lexists, reversed(files.all)):
        os.remove(path)
    for draft, path in zip(drafts.all, files.all, strict=True):
        if os.path.exists(draft):
            os.replace(draft, path)
