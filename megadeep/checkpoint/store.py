"""A run's `checkpoints/` folder: naming, finding, pruning and setting aside."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from itertools import count
from pathlib import Path
from typing import TypeVar

from megadeep.checkpoint.files import flush_folder, named_failure
from megadeep.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from megadeep.checkpoint.mirror import Mirror, folder_name
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.url import Location, Url
from megadeep.config.section import is_url, resolve_url
from megadeep.errors import UserError
from megadeep.text import without_credentials
from megadeep.world import World

T = TypeVar("T")

_WHOLE = re.compile(r"step-([0-9]{8,})")
_LEFTOVERS = ".incomplete-*"


class Store:
    """The checkpoints of one run folder."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / folder_name(step)

    def scratch(self, step: int, token: str) -> Path:
        """The token keeps a dying job's late writes out of the next job's save."""
        return self.folder / f".incomplete-{step:08d}-{token}"

    def steps(self) -> list[int]:
        """Newest first."""
        if os.path.lexists(self.folder) and not os.path.isdir(self.folder):
            raise UserError(f"{self.folder} is not a folder; if it is a link, is its disk mounted?")
        with named_failure("list", self.folder):
            names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted((int(match[1]) for name in names if (match := _WHOLE.fullmatch(name))), reverse=True)

    def damaged(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.damaged"))

    def commit(self, scratch: Path, step: int) -> None:
        flush_folder(scratch)
        with named_failure("create", self.path(step)):
            scratch.rename(self.path(step))
        flush_folder(self.folder)

    def prune(self, keep: int, spared: Collection[int]) -> None:
        """Leaves the `keep` newest checkpoints, and those of the `spared` steps."""
        for step in self.steps()[keep:]:
            if step not in spared:
                self.remove(step)

    def remove(self, step: int) -> None:
        # It loses its name first, so that a kill here leaves no half checkpoint.
        with named_failure("remove", self.path(step)):
            _remove(self.path(step).rename(self.scratch(step, "pruned")))

    def remove_leftovers(self) -> None:
        for path in self.folder.glob(_LEFTOVERS):
            _remove(path)

    def set_aside(self, path: Path) -> Path:
        names = (f"{path.name}{f'.{n}' if n else ''}.damaged" for n in count())
        target = next(self.folder / name for name in names if not (self.folder / name).exists())
        with named_failure("rename", path):
            return path.rename(target)


def _remove(path: Path) -> None:
    if path.is_symlink():  # A checkpoint that the user linked in belongs to another run.
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def is_checkpoint_or_run(path: Path) -> bool:
    return (
        (path / MANIFEST).exists()
        or Store(path).folder.is_dir()
        or (path / "events.jsonl").exists()
        or any(path.glob("rank-*.safetensors"))
    )


def candidates(location: str | os.PathLike[str]) -> Sequence[Location]:
    """A checkpoint folder itself, or the checkpoints of a run folder or a mirror, newest first."""
    if is_url(os.fspath(location)):
        return _at_url(os.fspath(location))
    path = Path(location).expanduser()
    if not path.is_dir():
        raise UserError(f"{path} is not a folder; give a checkpoint folder or a run folder")
    if not is_checkpoint_or_run(path):
        is_export = (path / "config.json").exists() or (path / "megadeep.json").exists()
        advice = "; `megadeep import` makes one of it" * is_export
        raise UserError(f"{path} is neither a checkpoint nor a run folder{advice}")
    store = Store(path)
    if steps := store.steps():
        return [store.path(step) for step in steps]
    if store.folder.is_dir() or (path / "events.jsonl").exists():
        raise UserError(f"the run {path} has no whole checkpoint")
    return [path]


def _at_url(text: str) -> list[Url]:
    try:
        url = Url(resolve_url(text))
    except ValueError as error:
        raise UserError(f"{without_credentials(text)}: {error}") from None
    url.check_protocol()
    if (url / MANIFEST).is_file():
        return [url]
    if steps := Mirror(url).steps():
        return [Mirror(url).path(step) for step in steps]
    raise UserError(f"{url} is no whole checkpoint, and holds none")


def use_newest_whole(
    paths: Sequence[Location], action: Callable[[Checkpoint], T], warn: Callable[[str], None], world: World
) -> T:
    """Run `action` on the first of `paths` in which no rank meets damage."""
    problems = []
    for path in paths:
        try:
            return world.together(lambda: action(Checkpoint(path)))  # noqa: B023
        except DamagedCheckpoint as damage:
            problems.append(str(damage))
            if path != paths[-1]:
                warn(f"{damage}; falling back to the checkpoint before it")
    older = f"; none of the {len(paths)} checkpoints is whole" if len(paths) > 1 else ""
    failure = DamagedCheckpoint(problems[-1] + older)
    failure.known_to_all_ranks = True
    raise failure
