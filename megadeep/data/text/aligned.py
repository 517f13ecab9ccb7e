"""Two text files in which line n of one translates line n of the other."""

import codecs
from collections.abc import Iterator
from itertools import chain

from megadeep.data.text.decoding import looks_binary, utf8_blocks, with_lf
from megadeep.data.text.records import TOO_LARGE, UNDECODABLE, BadRecord, OnPosition, Record, split_lines
from megadeep.errors import UserError


def aligned_records(
    source: str, target: str, encoding: str | None, on_position: OnPosition
) -> Iterator[Record]:
    """A blank or bad line takes its partner with it. `on_position` hears how much of both files is read."""
    _check_same_length(source, target, encoding)
    positions = [0, 0]

    def side(index: int, path: str) -> Iterator[str | BadRecord]:
        def report(position: int) -> None:
            positions[index] = position
            on_position(sum(positions))

        return (_decoded(line, path, number) for number, line in enumerate(_lines(path, encoding, report), 1))

    for first, second in zip(side(0, source), side(1, target), strict=False):
        if isinstance(first, BadRecord):
            yield first
        elif isinstance(second, BadRecord):
            yield second
        else:
            yield first, second


def _check_same_length(source: str, target: str, encoding: str | None) -> None:
    """Blank lines after the end of the other file do not matter."""
    lines, last_filled = zip(_count(source, encoding), _count(target, encoding), strict=True)
    if max(last_filled) > min(lines):
        raise UserError(
            f"{source} has {lines[0]:,} lines and {target} has {lines[1]:,}; "
            "aligned files need one line each for every pair"
        )


def _count(path: str, encoding: str | None) -> tuple[int, int]:
    """The number of lines, and that of the last one that is not blank."""
    number = last_filled = 0
    for number, line in enumerate(_lines(path, encoding, lambda position: None), 1):
        if line is None or line.removeprefix(codecs.BOM_UTF8).strip():
            last_filled = number
    return number, last_filled


def _lines(path: str, encoding: str | None, on_position: OnPosition) -> Iterator[bytes | None]:
    """Scraped sentences hold stray CRs, so a CR ends a line only in a file that starts with no LF."""
    blocks = utf8_blocks(path, encoding, on_position, keep_cr=True)
    head = next(blocks, b"")
    if looks_binary(head):
        raise UserError(f"{path} holds zero bytes: this is not a text file")
    whole = chain([head], blocks)
    return split_lines(with_lf(whole) if b"\r" in head and b"\n" not in head else whole)


def _decoded(line: bytes | None, path: str, number: int) -> str | BadRecord:
    if line is None:
        return BadRecord(f"{path}, line {number}", TOO_LARGE)
    try:
        # Files joined with `cat` have byte-order marks in the middle.
        return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r").decode()
    except UnicodeDecodeError:
        return BadRecord(f"{path}, line {number}", UNDECODABLE)
