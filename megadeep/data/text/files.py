"""From the paths that a user names to a list of files, in an order that no file system can change."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import xxhash

from megadeep.data.indexed.files import SUFFIXES as DATASET_SUFFIXES
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.text import compression
from megadeep.data.text.decoding import TextFile, looks_binary
from megadeep.data.text.foreign import DATASETS, foreign_format, records_in_text
from megadeep.errors import UserError

Format = Literal["text", "jsonl", "parquet"]

_FINGERPRINTED_BYTES = 2**16
# A folder with this many times more bytes in other tools' formats than in text is that tool's dataset.
_FOREIGN_RATIO = 10
_PARQUET_START = b"PAR1\x15"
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


def find_inputs(
    names: Sequence[str], format: Format | None = None, encoding: str | None = None
) -> InputFiles:
    """Each name is a file, a folder or a glob. A file that is reached twice is listed once."""
    files: dict[str, InputFile] = {}
    left_out: list[str] = []
    for name in names:
        matches = [name] if os.path.lexists(name) else matching(name)
        if not matches:
            raise UserError(f"{name}: no such file or folder")
        found, not_text = list[str](), list[str]()
        for match in matches:
            if match.endswith((".bin", ".idx")) and os.path.exists(DatasetFiles.named_by(match).idx):
                raise UserError(
                    f"{match} is already tokenised; list each such pair in data.train by its prefix"
                )
            if not os.path.isdir(match):
                found.append(match)
                continue
            for path in sorted(walk(match)):
                (found if _holds_documents(path, encoding) else not_text).append(path)
        _check_mostly_text(found, not_text)
        if not found:
            raise UserError(f"{name} holds no text, JSONL or Parquet file{dataset_hint(not_text)}")
        left_out += not_text
        for path in found:
            files.setdefault(os.path.realpath(path), _input_file(path, format, encoding))
    return InputFiles(list(files.values()), left_out)


def aligned_inputs(source: str, target: str) -> InputFiles:
    return InputFiles([_input_file(path, "text", None) for path in (source, target)], [], aligned=True)


def _input_file(path: str, format: Format | None, encoding: str | None) -> InputFile:
    content, text = head = TextFile(path, encoding).head()
    if message := foreign_format(DATASETS, path, head):
        raise UserError(message)
    if format is None:
        format = (
            "parquet"
            if content.startswith(_PARQUET_START)
            else _FORMAT_OF_SUFFIX.get(plain_suffix(path), "text")
        )
        if format == "text" and (message := records_in_text(path, plain_suffix(path), text)):
            raise UserError(message)
    return InputFile(path, format, os.path.getsize(path))


def _holds_documents(path: str, encoding: str | None) -> bool:
    if path.endswith(DATASET_SUFFIXES):
        return False
    if plain_suffix(path) in _FORMAT_OF_SUFFIX:
        return True
    if not os.path.isfile(path):
        return False
    content, text = TextFile(path, encoding).head()
    return content.startswith(_PARQUET_START) or not looks_binary(text)


def _check_mostly_text(found: Sequence[str], not_text: Sequence[str]) -> None:
    """Refuses a folder of another tool's shards, of which only the README would be read as text."""
    foreign = {
        path: message
        for path in filter(os.path.isfile, not_text)
        if not os.path.exists(DatasetFiles.named_by(path).idx)
        and (message := foreign_format(DATASETS, path, TextFile(path).head()))
    }
    text_bytes = sum(map(os.path.getsize, filter(os.path.isfile, found)))
    if sum(map(os.path.getsize, foreign)) > _FOREIGN_RATIO * text_bytes:
        raise UserError(foreign[max(foreign, key=os.path.getsize)])


def matching(pattern: str) -> list[str]:
    """Expands a glob. Leading folders that exist are taken literally, as one may be called `data [v2]`."""
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    return sorted(glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True))


def walk(folder: str) -> Iterator[str]:
    """Every file below `folder` that is not hidden. Links are followed, but into no folder twice."""
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        if os.path.realpath(parent) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))


def plain_suffix(path: str) -> str:
    """Returns a file's suffix in lower case, ignoring that of its compression: .jsonl for a.JSONL.gz."""
    stem, suffix = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def _refuse_unreadable(error: OSError) -> NoReturn:
    raise UserError(f"{error.filename} cannot be read: {error.strerror}") from None


def dataset_hint(paths: Sequence[str]) -> str:
    index = next((path for path in paths if path.endswith(".idx")), None)
    return f"; name a .bin/.idx pair by its prefix, such as {index.removesuffix('.idx')}" if index else ""
