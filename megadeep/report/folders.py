"""Finds the run folders that the command's arguments stand for, and gives each a short name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from megadeep.checkpoint.identity import RUN_FILE
from megadeep.checkpoint.url import Location
from megadeep.errors import UserError
from megadeep.text import printable

# What `megadeep sweep` puts in a run's folder, even if the run never gets as far as writing there.
SWEEP_SETTINGS, SWEEP_LOG = "sweep.json", "train.log"
_MARKS = ("events.jsonl", "metrics.jsonl", RUN_FILE, SWEEP_SETTINGS)


def named_runs(folders: Sequence[Location]) -> dict[str, Location]:
    """Names each run by its URL, or by its path without the leading folders that all paths share."""
    try:
        runs = [run for folder in folders for run in _runs_of(folder)]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    runs = [Path(os.path.abspath(run)) if isinstance(run, Path) else run for run in runs]
    shared = os.path.commonpath([run.parent for run in runs if isinstance(run, Path)] or [Path("/")])
    return {printable(str(run.relative_to(shared) if isinstance(run, Path) else run)): run for run in runs}


def _runs_of(folder: Location) -> Sequence[Location]:
    """A folder of runs, such as a sweep's, stands for them. An empty folder among them has not begun."""
    if _is_run(folder):
        return [folder]
    if isinstance(folder, Path) and folder.is_dir():
        inside = [each for each in folder.iterdir() if each.is_dir() and not each.name.startswith(".")]
        if runs := list(filter(_is_run, inside)):
            return sorted({*runs, *(each for each in inside if not any(each.iterdir()))}, key=_by_numbers)
    raise UserError(
        f"{folder} is neither a run folder nor a folder of runs: there is no metrics.jsonl or events.jsonl"
    )


def _is_run(folder: Location) -> bool:
    return any((folder / name).is_file() for name in _MARKS)


def _by_numbers(path: Path) -> list[str | float]:
    """Sorts `layers=4` before `layers=16`, and `lr=0.005` before `lr=0.01`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]
