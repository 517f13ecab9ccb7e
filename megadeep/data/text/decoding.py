"""Text files as people save them, read as UTF-8 with LF line ends."""

import codecs
import json
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from megadeep.data.text import compression
from megadeep.errors import UserError

BLOCK_BYTES = 2**18

_NEVER_IN_UTF8 = b"\xff"


def utf8_blocks(
    path: str,
    encoding: str | None = None,
    on_position: Callable[[int], None] = lambda position: None,
    *,
    keep_cr: bool = False,
) -> Generator[bytes, None, None]:
    """The file's text, decompressed, with no byte-order mark, in blocks that may end anywhere.

    Bytes that cannot be decoded come out as invalid UTF-8, for the caller to report with their line.
    `encoding` applies to a file with no byte-order mark. `on_position` hears how much of the file is read.
    """
    lines = 0
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UserError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            blocks = iter(partial(compression.decompressed(file).read, BLOCK_BYTES), b"")
            head = next(blocks, b"")
            text = _as_utf8(head, blocks, _encoding_of(head, encoding))
            for block in text if keep_cr else with_lf(text):
                on_position(file.tell())
                yield block
                lines += count_lines(block)
    except compression.DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{path} cannot be read: {error.strerror}") from None
        raise UserError(f"{path} is cut or damaged at or after line {lines + 1}: {error}") from None


def count_lines(block: bytes) -> int:
    """Four times as fast as `bytes.count`, which would show beside the tokenizer."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def looks_binary(head: bytes) -> bool:
    """Text may hold a stray zero byte; even random bytes hold four in a thousand."""
    return head.count(0) > max(1, len(head) // 1000)


def read_text(path: str, max_bytes: int) -> str:
    content = bytearray()
    for block in utf8_blocks(path):
        content += block
        if len(content) > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid UTF-8") from None


def _encoding_of(head: bytes, stated: str | None) -> str:
    detected = json.detect_encoding(head)
    if detected in ("utf-8-sig", "utf-16", "utf-32"):  # It has a byte-order mark.
        return detected
    if stated is not None:
        name = codecs.lookup(stated).name
        if name in ("utf-16", "utf-32"):  # These two codecs insist on a mark.
            return detected if detected.startswith(name) else f"{name}-le"
        return name
    # Unmarked UTF-16 and UTF-32 show as zero bytes throughout; a stray one or two prove nothing.
    return detected if head.count(0) * 16 >= len(head) else "utf-8"


def _as_utf8(head: bytes, rest: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    if encoding in ("utf-8", "utf-8-sig"):
        yield head.removeprefix(codecs.BOM_UTF8)
        yield from rest
        return
    # Both handlers turn bad input into lone surrogates, which no UTF-8 decoder accepts.
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    for block in chain([head], rest, [b""]):
        try:
            yield decoder.decode(block, final=not block).encode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            yield error.object[: error.start].decode(error.encoding, errors).encode(errors="surrogatepass")
            yield _NEVER_IN_UTF8
            return


def with_lf(blocks: Iterable[bytes]) -> Iterator[bytes]:
    after_cr = False
    for block in filter(None, blocks):
        if after_cr:
            block = block.removeprefix(b"\n")
        after_cr = block.endswith(b"\r")
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
