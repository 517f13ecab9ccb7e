"""Two text files in which line n of one translates line n of the other."""

import os
from collections.abc import Iterator

from megadeep.data.text.decoding import BAD_BYTES, OnPosition, TextFile, looks_binary
from megadeep.data.text.records import BINARY, TOO_LARGE, UNDECODABLE, BadRecord, Record
from megadeep.errors import UserError


def aligned_records(
    source: str, target: str, encoding: str | None, on_position: OnPosition
) -> Iterator[Record]:
    """Yields each pair of lines, or a bad record if either is bad. `on_position` gets the bytes read."""
    lines, last_filled = zip(*(_count(TextFile(path, encoding)) for path in (source, target)), strict=True)
    if max(last_filled) > min(lines):  # Blank lines after the end of the other file do not matter.
        raise UserError(
            f"{source} has {lines[0]:,} lines and {target} has {lines[1]:,}; "
            "aligned files need one line each for every pair"
        )
    # The source's progress stands for both.
    scale = 1 + os.path.getsize(target) / max(1, os.path.getsize(source))
    sources = _sentences(TextFile(source, encoding, lambda position: on_position(round(position * scale))))
    for first, second in zip(sources, _sentences(TextFile(target, encoding)), strict=False):
        if isinstance(first, BadRecord):
            yield first
        else:
            yield second if isinstance(second, BadRecord) else (first, second)


def _count(file: TextFile) -> tuple[int, int]:
    """The number of lines, and that of the last one that is not blank."""
    number = last_filled = 0
    for number, sentence in enumerate(_sentences(file), 1):
        if isinstance(sentence, BadRecord) or sentence.strip():
            last_filled = number
    return number, last_filled


def _sentences(file: TextFile) -> Iterator[str | BadRecord]:
    """Yields a file's lines. Scraped text has stray CRs, so CR ends a line only if the head has no LF."""
    _, head = file.head()
    if looks_binary(head):
        raise UserError(f"{file.path} holds {BINARY}")
    for line in file.lines(newline=None if "\r" in head and "\n" not in head else "\n"):
        if line is None or BAD_BYTES in line:
            yield BadRecord.at(file, TOO_LARGE if line is None else UNDECODABLE)
        else:
            yield line.rstrip("\r\n")
