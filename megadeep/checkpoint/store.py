"""Names, finds, prunes and renames the checkpoints in a run's `checkpoints/` folder."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TypeVar

from megadeep.checkpoint.files import flush_folder, named_failure
from megadeep.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Inventory, folder_name, inventory
from megadeep.checkpoint.mirror import Mirror
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.url import Location, Url
from megadeep.config.section import is_url, resolve_url
from megadeep.errors import RunError, UserError
from megadeep.text import without_credentials
from megadeep.world import World

T = TypeVar("T")

_WHOLE = re.compile(r"step-([0-9]{8,})")
_SCRATCH = re.compile(r"\.incomplete-[0-9]{8,}-([0-9a-f]{8}|pruned)")
_RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")


class Store:
    """The checkpoints of one run folder. It deletes only what a manifest with one of `run_ids` lists."""

    def __init__(self, run_folder: Path, run_ids: Collection[str] = ()) -> None:
        self.folder, self.run_ids = run_folder / "checkpoints", run_ids
        self._inventories: dict[int, tuple[tuple[int, ...], Inventory | None]] = {}
        self._held: int | None = None
        self._pruning = threading.Lock()

    def path(self, step: int) -> Path:
        return self.folder / folder_name(step)

    def scratch(self, step: int, token: str) -> Path:
        """Returns a temporary folder for a save. `token` keeps a dying job's writes out of the next job's."""
        return self.folder / f".incomplete-{step:08d}-{token}"

    def steps(self) -> list[int]:
        """Returns the saved steps, newest first. It ignores a folder that holds no checkpoint files."""
        if os.path.lexists(self.folder) and not os.path.isdir(self.folder):
            raise UserError(f"{self.folder} is not a folder; if it is a link, is its disk mounted?")
        with named_failure("list", self.folder):
            paths = list(self.folder.iterdir()) if self.folder.is_dir() else []
            named = (
                match for path in paths if (match := _WHOLE.fullmatch(path.name)) and _is_checkpoint(path)
            )
            return sorted((int(match[1]) for match in named), reverse=True)

    def damaged(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.damaged"))

    def inventory(self, step: int) -> Inventory | None:
        """Returns a checkpoint's ids and files. It is cached, as a very deep model's manifest is large."""
        try:
            status = (self.path(step) / MANIFEST).stat()
        except OSError:
            return None
        version, known = (status.st_ino, status.st_ctime_ns, status.st_size), self._inventories.get(step)
        if known is None or known[0] != version:
            known = self._inventories[step] = version, inventory(self.path(step))
        return known[1]

    def commit(self, scratch: Path, step: int) -> None:
        flush_folder(scratch)
        with named_failure("create", target := self.path(step)):
            if not os.path.lexists(target):
                scratch.rename(target)
            else:  # It holds a user's files, which stay. The manifest comes last.
                names = sorted(os.listdir(scratch), key=lambda name: name == MANIFEST)
                if taken := set(names) & set(os.listdir(target)):
                    raise RunError(f"{target / min(taken)} exists already, and this run did not write it")
                for name in names:
                    (scratch / name).rename(target / name)
                scratch.rmdir()
                flush_folder(target)
        flush_folder(self.folder)

    def prune(self, keep: int, spared: Collection[int]) -> None:
        """Deletes the run's own checkpoints, except the `keep` newest and the `spared` steps."""
        with self._pruning:
            for step in self.steps():
                if keep:
                    keep -= self._is_own(step)
                elif step not in spared and step != self._held and self._is_own(step):
                    self._remove(step)

    @contextmanager
    def holding(self, step: int) -> Iterator[None]:
        """Protects a checkpoint from pruning while the block runs."""
        with self._pruning:
            self._held = step
        try:
            yield
        finally:
            self._held = None

    def undo(self, step: int) -> None:
        """Deletes a checkpoint that a rollback has undone. If another run wrote it, it is only renamed."""
        with self._pruning:
            if self._is_own(step):
                self._remove(step)
            else:
                self.set_aside(self.path(step), "undone")

    def remove_leftovers(self) -> None:
        for path in self.folder.glob(".incomplete-*"):
            if _SCRATCH.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def set_aside(self, path: Path, reason: str = "damaged") -> Path:
        names = (f"{path.name}{f'.{n}' if n else ''}.{reason}" for n in count())
        target = next(self.folder / name for name in names if not (self.folder / name).exists())
        with named_failure("rename", path):
            return path.rename(target)

    def _is_own(self, step: int) -> bool:
        found = self.inventory(step)
        return found is not None and found.run_id in self.run_ids and not self.path(step).is_symlink()

    def _remove(self, step: int) -> None:
        folder, listed = self.path(step), self.inventory(step)
        assert listed is not None
        with named_failure("remove", folder):
            if set(os.listdir(folder)) <= listed.files.keys():
                # Rename it first, so that a kill here leaves no partial checkpoint.
                shutil.rmtree(folder.rename(self.scratch(step, "pruned")), ignore_errors=True)
            else:  # The manifest goes last, so that after a kill it still says which files are ours.
                for name in sorted(listed.files, key=lambda name: name == MANIFEST):
                    (folder / name).unlink(missing_ok=True)
        self._inventories.pop(step, None)


def _is_checkpoint(path: Path) -> bool:
    try:
        return os.path.lexists(path / MANIFEST) or any(map(_RANK_FILE.fullmatch, os.listdir(path)))
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_checkpoint_or_run(path: Path) -> bool:
    return (
        (path / MANIFEST).exists()
        or Store(path).folder.is_dir()
        or (path / "events.jsonl").exists()
        or any(path.glob("rank-*.safetensors"))
    )


def candidates(location: str | os.PathLike[str]) -> Sequence[Location]:
    """Returns the checkpoints that a path or URL stands for: itself, or a run's, newest first."""
    if isinstance(path := located(location), Url):
        return _at_url(path)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder; give a checkpoint folder or a run folder")
    if not is_checkpoint_or_run(path):
        is_export = (path / "config.json").exists() or (path / "megadeep.json").exists()
        advice = "; `megadeep import` converts it to a run folder" * is_export
        raise UserError(f"{path} is neither a checkpoint nor a run folder{advice}")
    store = Store(path)
    if steps := store.steps():
        return [store.path(step) for step in steps]
    if store.folder.is_dir() or (path / "events.jsonl").exists():
        raise UserError(f"the run {path} has no whole checkpoint")
    return [path]


def located(location: str | os.PathLike[str]) -> Location:
    """Parses a path or URL that a user has typed."""
    if not is_url(text := os.fspath(location)):
        return Path(text).expanduser()
    try:
        url = Url(resolve_url(text))
    except ValueError as error:
        raise UserError(f"{without_credentials(text)}: {error}") from None
    url.check_protocol()
    return url


def _at_url(url: Url) -> list[Url]:
    if (url / MANIFEST).is_file():
        return [url]
    if steps := Mirror(url).steps():
        return [Mirror(url).path(step) for step in steps]
    raise UserError(f"{url} is not a complete checkpoint, and holds none")


def use_newest_whole(
    paths: Sequence[Location], action: Callable[[Checkpoint], T], warn: Callable[[str], None], world: World
) -> T:
    """Runs `action` on the first of `paths` that no rank finds damaged, and returns its result."""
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
