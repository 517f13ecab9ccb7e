"""Writing files so that they survive a crash: flushed to disk, with a checksum for each block."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from megadeep.checkpoint.url import read_or_empty
from megadeep.errors import RunError

BLOCK_BYTES = 1 << 20
FLOAT_BYTES = 4
ELEMENT_BYTES = {"F32": FLOAT_BYTES, "BF16": 2}


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@contextmanager
def named_failure(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot {verb} {path}: {error.strerror or error}") from error


def write_durably(path: Path, chunks: Iterable[bytes | memoryview]) -> tuple[int, list[str]]:
    """Create the file; return its size and its blocks' checksums."""
    size, checksums, block = 0, [], xxhash.xxh3_64()
    with named_failure("write", path), open(path, "xb", buffering=BLOCK_BYTES // 4) as file:
        for chunk in chunks:
            rest = memoryview(chunk).cast("B")
            while rest:
                room = BLOCK_BYTES - size % BLOCK_BYTES
                part, rest = rest[:room], rest[room:]
                block.update(part)
                file.write(part)
                size += len(part)
                if len(part) == room:
                    checksums.append(block.hexdigest())
                    block.reset()
        file.flush()
        os.fsync(file.fileno())
    return size, [*checksums, block.hexdigest()] if size % BLOCK_BYTES else checksums


def replace_file(path: Path, content: bytes) -> None:
    """Replaces a file atomically, unless it already has this content."""
    scratch = path.with_name(f".{path.name}.incomplete")
    with named_failure("write", path):
        if read_or_empty(path.parent, path.name) != content:
            scratch.unlink(missing_ok=True)
            write_durably(scratch, [content])
            scratch.rename(path)
            flush_folder(path.parent)


def flush_folder(path: Path) -> None:
    """Make the names in a folder durable."""
    with named_failure("flush", path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def safetensors_header(
    shapes: dict[str, tuple[int, ...]], dtype: str = "F32"
) -> tuple[bytes, dict[str, int]]:
    """The header of a file of tensors in this order, and where each one starts in the file.

    The safetensors library writes only tensors that are all in memory at once; this lets them be streamed.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, shape in shapes.items():
        starts[name], end = end, end + ELEMENT_BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[name], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}
