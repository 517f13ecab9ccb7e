"""An array in a file, read a slice at a time.

Unlike a memory map, `pread` waits for the disk without the GIL, and a file that is cut gives an error and not
a signal. A few files are open at once, however many a run has.
"""

import os
import weakref
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.errors import UserError

_OPEN_FILES = 128


class _Stamp(NamedTuple):
    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, path: str) -> "_Stamp":
        status = os.stat(path)
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


class _Descriptor:
    """An open file, which is closed once neither the cache nor a reading thread holds it."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@lru_cache(_OPEN_FILES)
def _opened(path: str, stamp: _Stamp) -> _Descriptor:
    return _Descriptor(path)


class FileArray:
    def __init__(self, path: str, dtype: np.dtype, count: int | None = None, offset: int = 0) -> None:
        """`count` elements from byte `offset` on. None: up to the end of the file."""
        self.path, self.dtype, self.offset = path, dtype, offset
        try:
            self._stamp = _Stamp.of(path)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}") from None
        self._count = (self._stamp.size - offset) // dtype.itemsize if count is None else count
        self.fingerprint: str | None = None
        """If set, a file that is touched or replaced stays readable as long as it has this fingerprint."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> Tokens:
        start, stop, _ = part.indices(self._count)
        size = max(0, stop - start) * self.dtype.itemsize
        try:
            file = _opened(self.path, self._stamp)
            content = os.pread(file.number, size, self.offset + start * self.dtype.itemsize)
            stamp = _Stamp.of(self.path)
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error.strerror}") from None
        if stamp == self._stamp and len(content) == size:
            return np.frombuffer(content, self.dtype)
        if stamp == self._stamp or stamp.size != self._stamp.size or not self._has_the_same_content():
            raise UserError(
                f"{self.path} was cut, changed or replaced while in use "
                f"(it had {self._stamp.size:,} bytes, and has {stamp.size:,}); restore it and start again"
            )
        self._stamp = stamp
        return self[part]

    def _has_the_same_content(self) -> bool:
        now = FileArray(self.path, self.dtype, self._count, self.offset)
        return self.fingerprint == probed_fingerprint(now)


def first_bytes(path: str, count: int) -> bytes:
    return FileArray(path, np.dtype("u1"))[:count].tobytes()
