"""Gives files in any fsspec store the part of `Path`'s interface that checkpoints need."""

import io
import os
import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from megadeep.errors import RunError, UserError
from megadeep.text import without_credentials

T = TypeVar("T")

_READ_BYTES = 8 << 20
_MOST_READS_AHEAD = 8
_PAUSES_BETWEEN_READS = (1, 4)  # seconds
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")
_SHORTEST_SECRET = 6


class StoreError(RunError):
    """A store did not answer, or refused. The message holds no credential."""


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True)
class Url:
    """A file or folder in a store. A missing file raises FileNotFoundError, and other failures StoreError."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    @property
    def on_disk(self) -> bool:
        return "://" not in self.text or self.text.startswith(("file://", "local://"))

    def absolute(self) -> "Url":
        return self

    def check_protocol(self) -> None:
        import fsspec

        try:
            fsspec.get_filesystem_class(fsspec.core.split_protocol(self.text)[0])
        except (ImportError, ValueError) as error:
            raise UserError(f"{self} cannot be opened: {error}") from None

    def is_file(self) -> bool:
        try:
            return bool(self._read(lambda store, path: store.info(path))["type"] == "file")
        except FileNotFoundError:
            return False

    def stat(self) -> Status:
        return Status(self._read(lambda store, path: store.info(path))["size"])

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self._read(lambda store, path: bytes(store.cat_file(path, start=start, end=stop)))

    def open(self, mode: str) -> BinaryIO:
        assert mode == "rb"
        return cast(BinaryIO, io.BufferedReader(_Ranges(self)))

    def sizes(self) -> dict[str, int]:
        """Returns the size of every file below this folder, by its relative path."""

        def listed(store: Any, path: str) -> dict[str, int]:
            found = store.find(path, detail=True)
            return {name.removeprefix(f"{path}/"): each["size"] for name, each in found.items()}

        try:
            return self._call("list", listed)
        except FileNotFoundError:
            return {}

    def upload(self, file: Path) -> None:
        self._write(lambda store, path: store.put_file(str(file), path))

    def write_bytes(self, content: bytes) -> None:
        """Writes the file atomically, on a disk as well as in an object store."""

        def write(store: Any, path: str) -> None:
            scratch = f"{path}.incomplete" if self.on_disk else path
            store.pipe_file(scratch, content)
            if self.on_disk:
                os.replace(scratch, path)

        self._write(write)

    def remove(self) -> None:
        """Removes one file. It uses `rm_file`, because s3fs's `rm` would hide a refusal by the store."""
        with suppress(FileNotFoundError):
            self._call("remove", lambda store, path: store.rm_file(path))

    def remove_if_empty(self) -> None:
        """Removes an empty folder on a disk. An object store has no folders to remove."""
        if self.on_disk:
            with suppress(FileNotFoundError, StoreError):
                self._call("remove", lambda store, path: os.rmdir(path))

    def _write(self, action: Callable[[Any, str], object]) -> None:
        try:
            self._call("write", action)
        except FileNotFoundError as error:  # Such as the bucket.
            raise StoreError(f"cannot write {self}: {_without_secrets(str(error))}") from None

    def _read(self, action: Callable[[Any, str], T]) -> T:
        for pause in _PAUSES_BETWEEN_READS:
            try:
                return self._call("read", action)
            except StoreError:
                time.sleep(pause)
        return self._call("read", action)

    def _call(self, verb: str, action: Callable[[Any, str], T]) -> T:
        import fsspec

        options = {"auto_mkdir": True} if self.on_disk else {"use_listings_cache": False}
        try:
            return action(*fsspec.core.url_to_fs(self.text, **options))
        except FileNotFoundError:
            raise
        except Exception as error:  # Each store's library has errors of its own.
            cause = _without_secrets(str(error) or type(error).__name__)
            raise StoreError(f"cannot {verb} {self}: {cause}") from None


Location = Path | Url


def read_or_empty(folder: Location, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""


class _Ranges(io.RawIOBase):
    """Reads a remote file in large ranges, and prefetches more of them the longer it is read in order."""

    def __init__(self, url: Url) -> None:
        self._url, self._size, self._position = url, url.stat().st_size, 0
        self._threads = ThreadPoolExecutor(_MOST_READS_AHEAD, "megadeep-read")
        self._ranges: deque[tuple[int, Future[bytes]]] = deque()  # consecutive, each with its start
        self._in_a_row = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        start, fetched = self._range_here()
        content = memoryview(fetched.result())[self._position - start :][: len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _range_here(self) -> tuple[int, Future[bytes]]:
        ranges = self._ranges
        while ranges and not 0 <= self._position - ranges[0][0] < _READ_BYTES:
            start, passed = ranges.popleft()
            passed.cancel()
            self._in_a_row = self._in_a_row + 1 if self._position == start + _READ_BYTES else 0
        start = ranges[-1][0] + _READ_BYTES if ranges else self._position
        while len(ranges) <= min(self._in_a_row, _MOST_READS_AHEAD) and start < self._size:
            stop = min(start + _READ_BYTES, self._size)
            ranges.append((start, self._threads.submit(self._url.read_bytes, start, stop)))
            start = stop
        return ranges[0]


def _without_secrets(text: str) -> str:
    """Removes credentials from a store's error, which may quote the request that it refused."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "…")
    return without_credentials(text)
