"""An export's folder, which appears only when it is whole and never replaces anything."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megadeep.checkpoint.files import flush_folder, named_failure
from megadeep.errors import UserError


def refuse_occupied(out: Path) -> None:
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise UserError(f"{out} exists already; megadeep never overwrites, so name a new or empty folder")
    if out.exists() and out.samefile("."):
        raise UserError(f"{out} is the current folder, which would be replaced; name a new one")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A hidden folder to fill, renamed to `out` on success and removed otherwise."""
    refuse_occupied(out)
    scratch = out.parent / f".{out.name}.incomplete-{uuid.uuid4().hex[:8]}"
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"cannot create {out}: {error.strerror}") from None
    try:
        yield scratch
        flush_folder(scratch)
        with named_failure("create", out):
            scratch.rename(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
