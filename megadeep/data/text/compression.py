"""Compressed files, recognised by their first bytes whatever their names."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from typing import Any, cast

import zstandard

SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
"""What reading a cut or damaged file raises."""


def decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    """The content of `file`, which the caller still closes."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return io.BufferedReader(_ZstdReader(file))
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return bz2.BZ2File(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return cast(io.BufferedIOBase, lzma.LZMAFile(file))
    return file


class _ZstdReader(io.RawIOBase):
    """The library's own stream reader ends quietly where a file is cut; this one raises."""

    # Small, because each compressed byte can expand to 32 KiB.
    _FEED_BYTES = 4096

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame = self._decompressor.decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            compressed = self._frame.unused_data or self._file.read(self._FEED_BYTES)
            if self._frame.eof:
                if not compressed:
                    return 0
                self._frame = self._decompressor.decompressobj()
            if not compressed:
                raise EOFError("the compressed data ends in the middle of a frame")
            self._ready = memoryview(self._frame.decompress(compressed))
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count
