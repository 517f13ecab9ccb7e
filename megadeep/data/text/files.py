"""From the paths that a user names to a list of files, in an order that no file system can change."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NoReturn

import xxhash

from megadeep.data.indexed.files import SUFFIXES as DATASET_SUFFIXES
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.text import compression
from megadeep.data.text.decoding import looks_binary, utf8_blocks
from megadeep.errors import UserError

Format = Literal["text", "jsonl", "parquet"]

_FINGERPRINTED_BYTES = 2**16
_FORMAT_OF_SUFFIX: dict[str, Format] = {
    ".txt": "text",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}


@dataclass(frozen=True)
class InputFile:
    path: str
    format: Format
    size: int


@dataclass(frozen=True)
class InputFiles:
    files: list[InputFile]
    left_out: list[str]
    """Files inside the named folders that are not text."""
    aligned: bool = False
    """The files are a source and a target, line for line."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def origins(self) -> frozenset[str]:
        """A fingerprint of each file, from its size and its two ends, whatever its name."""
        return frozenset(_fingerprint(file) for file in self.files if file.size)


def _fingerprint(file: InputFile) -> str:
    with open(file.path, "rb") as content:
        head = content.read(_FINGERPRINTED_BYTES)
        content.seek(max(len(head), file.size - _FINGERPRINTED_BYTES))
        return xxhash.xxh3_64_hexdigest(head + content.read(_FINGERPRINTED_BYTES), seed=file.size)


def find_inputs(names: Sequence[str], format: Format | None = None) -> InputFiles:
    """Each name is a file, a folder or a glob. A file that is reached twice is listed once."""
    files: dict[str, InputFile] = {}
    left_out: list[str] = []
    for name in names:
        found, not_text = _expand(name)
        if not found:
            raise UserError(f"{name} holds no text, JSONL or Parquet file{dataset_hint(not_text)}")
        left_out += not_text
        for path in found:
            file = InputFile(path, format or _named_format(path) or "text", _regular_file_size(path))
            files.setdefault(os.path.realpath(path), file)
    return InputFiles(list(files.values()), left_out)


def aligned_inputs(source: str, target: str) -> InputFiles:
    files = [InputFile(path, "text", _regular_file_size(path)) for path in (source, target)]
    return InputFiles(files, [], aligned=True)


def _expand(name: str) -> tuple[list[str], list[str]]:
    matches = [name] if os.path.lexists(name) else _glob(name)
    if not matches:
        raise UserError(f"{name}: no such file or folder")
    found: list[str] = []
    not_text: list[str] = []
    for match in matches:
        if match.endswith((".bin", ".idx")) and os.path.exists(DatasetFiles.named_by(match).idx):
            raise UserError(f"{match} is already tokenised; list each such pair in data.train by its prefix")
        if not os.path.isdir(match):
            found.append(match)
            continue
        for path in sorted(_walk(match)):
            (found if _holds_documents(path) else not_text).append(path)
    return found, not_text


def _glob(pattern: str) -> list[str]:
    """The leading folders that exist are taken as they are spelt: one may be called `data [v2]`."""
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    return sorted(glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True))


def _walk(folder: str) -> Iterator[str]:
    """Every file below `folder` that is not hidden. Links are followed, but into no folder twice."""
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        if os.path.realpath(parent) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))


def _holds_documents(path: str) -> bool:
    if path.endswith(DATASET_SUFFIXES):
        return False
    if _named_format(path) is not None:
        return True
    if not os.path.isfile(path):
        return False
    with closing(utf8_blocks(path)) as blocks:
        return not looks_binary(next(blocks, b""))


def _named_format(path: str) -> Format | None:
    stem, suffix = os.path.splitext(path.lower())
    if suffix in compression.SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _FORMAT_OF_SUFFIX.get(suffix)


def _regular_file_size(path: str) -> int:
    try:
        size = os.path.getsize(path)
    except OSError as error:
        _refuse_unreadable(error)
    if not os.path.isfile(path):
        raise UserError(f"{path} is not a regular file")
    if not os.access(path, os.R_OK):
        raise UserError(f"{path} cannot be read: Permission denied")
    return size


def _refuse_unreadable(error: OSError) -> NoReturn:
    raise UserError(f"{error.filename} cannot be read: {error.strerror}") from None


def dataset_hint(paths: Sequence[str]) -> str:
    index = next((path for path in paths if path.endswith(".idx")), None)
    return f"; name a .bin/.idx pair by its prefix, such as {index.removesuffix('.idx')}" if index else ""
