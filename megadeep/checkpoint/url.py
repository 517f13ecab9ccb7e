"""A file or folder in any store that fsspec reaches, with those methods of a path that a checkpoint needs."""

import io
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from megadeep.errors import RunError, UserError
from megadeep.text import without_credentials

T = TypeVar("T")

_READ_BYTES = 8 << 20
_PAUSES_BETWEEN_READS = (1, 4)  # seconds
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")
_SHORTEST_SECRET = 6


class StoreError(RunError):
    """A store did not answer, or refused. The message holds no credential."""


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True)
class Url:
    """What is missing raises FileNotFoundError, and any other failure StoreError."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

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
        return cast(BinaryIO, io.BufferedReader(_Ranges(self), _READ_BYTES))

    def sizes(self) -> dict[str, int]:
        """Of all the files below it, by their paths from here."""

        def listed(store: Any, path: str) -> dict[str, int]:
            found = store.find(path, detail=True)
            return {name.removeprefix(f"{path}/"): each["size"] for name, each in found.items()}

        try:
            return self._call("list", listed)
        except FileNotFoundError:
            return {}

    def upload(self, file: Path) -> None:
        try:
            self._call("write", lambda store, path: store.put_file(str(file), path))
        except FileNotFoundError as error:  # Such as the bucket.
            raise StoreError(f"cannot write {self}: {_without_secrets(str(error))}") from None

    def remove(self) -> None:
        """With all that is below it."""
        self._call("remove", lambda store, path: store.exists(path) and store.rm(path, recursive=True))

    def _read(self, action: Callable[[Any, str], T]) -> T:
        for pause in _PAUSES_BETWEEN_READS:
            try:
                return self._call("read", action)
            except StoreError:
                time.sleep(pause)
        return self._call("read", action)

    def _call(self, verb: str, action: Callable[[Any, str], T]) -> T:
        import fsspec

        on_disk = fsspec.core.split_protocol(self.text)[0] in (None, "file", "local")
        options = {"auto_mkdir": True} if on_disk else {"use_listings_cache": False}
        try:
            return action(*fsspec.core.url_to_fs(self.text, **options))
        except FileNotFoundError:
            raise
        except Exception as error:  # Each store's library has errors of its own.
            cause = _without_secrets(str(error) or type(error).__name__)
            raise StoreError(f"cannot {verb} {self}: {cause}") from None


Location = Path | Url


class _Ranges(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self._url, self._size, self._position = url, url.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        content = self._url.read_bytes(self._position, stop) if stop > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _without_secrets(text: str) -> str:
    """A store's error may quote the request that it refused."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "…")
    return without_credentials(text)
