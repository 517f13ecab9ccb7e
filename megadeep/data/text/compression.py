"""Compressed files, recognised by their first bytes whatever their names."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What reading a cut or damaged file raises."""


def decompressed(file: io.BufferedReader) -> Any:
    """The content of `file` as a buffered binary stream. The caller still closes `file`."""
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return io.BufferedReader(_AllStreams(file, bz2.BZ2Decompressor))
    if head.startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(_AllStreams(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)))
    return file


class _AllStreams(io.RawIOBase):
    """Reads every stream of a file. `BZ2File` and `LZMAFile` stop silently at padding or a damaged stream."""

    def __init__(self, file: io.BufferedReader, new_decompressor: Callable[[], Any]) -> None:
        self._file, self._new_decompressor, self._stream = file, new_decompressor, new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            compressed = b""
            if self._stream.eof:
                compressed = self._stream.unused_data
                while not (compressed := compressed.lstrip(b"\0")):
                    if not (compressed := self._file.read(2**16)):
                        return 0
                self._stream = self._new_decompressor()
            elif self._stream.needs_input and not (compressed := self._file.read(2**16)):
                raise EOFError("the compressed data ends in the middle of a stream")
            content = self._stream.decompress(compressed, len(buffer))
        buffer[: len(content)] = content
        return len(content)
