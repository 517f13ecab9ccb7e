"""Text files as people save them: decompressed, and decoded by their byte-order mark or a stated encoding."""

import codecs
import io
import json
import os
import stat
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megadeep.data.text import compression
from megadeep.errors import UserError

BLOCK_BYTES = 2**18
MAX_RECORD_BYTES = 64 * 2**20
"""The limit on a line or a Parquet value. A text file has no such limit, because it is read in parts."""
MAX_JSON_BYTES = 256 * 2**20

BAD_BYTES = "\udcff"
"""Stands for bytes that cannot be decoded, so that one record is at fault and not the rest of its file."""
_MARK_BAD_BYTES = "megadeep.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (BAD_BYTES, error.end))

_MARKED_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # It begins like UTF-16's.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

OnPosition = Callable[[int], None]
"""A progress callback, which is given the number of bytes read from the disk so far."""


@dataclass
class TextFile:
    path: str
    encoding: str | None = None
    """Applies if the file has no byte-order mark. None: UTF-8."""
    on_position: OnPosition = lambda position: None
    line: int = 1
    """Where the block or line that was last yielded begins."""

    def head(self) -> tuple[bytes, str]:
        """The start of the content, as it is and decoded."""
        with self._content() as (content, _):
            head = content.read(2**18)
            return head, head.decode(self._codec(head), _MARK_BAD_BYTES)

    def blocks(self) -> Generator[str, None, None]:
        """The text, with LF line ends, in blocks that may end anywhere."""
        with self._text(newline=None) as (text, file):
            while block := text.read(BLOCK_BYTES):
                self.on_position(file.tell())
                yield block
                self.line += block.count("\n")

    def lines(self, newline: str | None = None) -> Generator[str | None, None, None]:
        """Yields each line with its line end. A line over the limit gives None, and is never held whole."""
        with self._text(newline) as (text, file):
            while line := text.readline(MAX_RECORD_BYTES + 2):
                if self.line % 1024 == 0:
                    self.on_position(file.tell())
                if len(line) * 4 < MAX_RECORD_BYTES or _size(line) <= MAX_RECORD_BYTES:
                    yield line.removeprefix("\ufeff")  # Files joined with `cat` have marks in the middle.
                else:
                    yield None
                    while line and not line.endswith("\n"):
                        line = text.readline(BLOCK_BYTES)
                self.line += 1
            self.on_position(file.tell())

    @contextmanager
    def _text(self, newline: str | None) -> Iterator[tuple[io.TextIOWrapper, io.BufferedReader]]:
        with (
            self._content() as (content, file),
            io.TextIOWrapper(content, self._codec(content.peek(4)), _MARK_BAD_BYTES, newline) as text,
        ):
            # Each read gives up the GIL, and the default of 8 KiB would starve the tokenizer's threads.
            text._CHUNK_SIZE = BLOCK_BYTES  # type: ignore[attr-defined]
            yield text, file

    @contextmanager
    def _content(self) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
        """The decompressed content, and the file under it."""
        self.line = 1
        try:
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise UserError(f"{self.path} is not a regular file")
            with open(self.path, "rb") as file:
                yield compression.decompressed(file), file
        except compression.DAMAGE as error:
            if isinstance(error, OSError) and error.strerror:
                raise UserError(f"{self.path} cannot be read: {error.strerror}") from None
            raise UserError(f"{self.path} is cut or damaged at or after line {self.line}: {error}") from None

    def _codec(self, head: bytes) -> str:
        stated = self.encoding or "utf-8"
        try:
            "a".encode(stated).decode(stated, _MARK_BAD_BYTES)
        except (LookupError, ValueError):
            raise UserError(f"{stated!r} is not a text encoding") from None
        marked = next((codec for mark, codec in _MARKED_ENCODINGS.items() if head.startswith(mark)), None)
        if head and not marked and (name := codecs.lookup(stated).name) in ("utf-16", "utf-32"):
            raise UserError(
                f"{self.path} has no byte-order mark; name its encoding as {name}-le or {name}-be"
            )
        return marked or stated


def _size(line: str) -> int:
    return len(line.removesuffix("\n").encode(errors="replace"))


def looks_binary(head: str) -> bool:
    """Text may hold a stray zero byte; even random bytes hold four in a thousand."""
    return "\0" in head and head.count("\0") > max(1, len(head) // 1000)


def read_text(path: str, max_bytes: int) -> str:
    blocks, size = [], 0
    for block in TextFile(path).blocks():
        blocks.append(block)
        if (size := size + len(block.encode(errors="replace"))) > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB")
    text, bad, _ = "".join(blocks).partition(BAD_BYTES)
    if bad:
        line = text.count("\n") + 1
        raise UserError(f"{path}, line {line}: not valid UTF-8")
    return text


def read_object(file: Path) -> dict[str, Any]:
    """A JSON file of settings, or a tokenizer's."""
    try:
        content = json.loads(read_text(str(file), MAX_JSON_BYTES))
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{file} is nested too deeply") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} does not hold a JSON object")
    return content
