"""The documents or sentence pairs in a text, JSONL or Parquet file, read as a stream."""

import codecs
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic_core import from_json

from megadeep.data.text.decoding import count_lines, looks_binary, utf8_blocks
from megadeep.data.text.files import InputFile
from megadeep.errors import UserError

MAX_RECORD_BYTES = 64 * 2**20
"""Of a JSONL line or a Parquet value. A text file has no such limit, because it is read in parts."""

TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB"
UNDECODABLE = "the bytes are not valid text; save the file as UTF-8, or give `prepare` its --encoding"
_PARQUET_BATCH_BYTES = 2**22
_LINES_SEARCHED_FOR_KEYS = 100
_JSON_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object", str: "a string"}

OnPosition = Callable[[int], None]


@dataclass(frozen=True)
class BadRecord:
    place: str
    problem: str

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}"


Record = tuple[str, ...] | BadRecord
"""A document's one text, or a sentence pair's two."""


def text_parts(path: str, encoding: str | None, on_position: OnPosition) -> Iterator[str | BadRecord]:
    """The one document of a text file, in parts. A bad record ends it, and spoils the parts before it."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    try:
        for number, block in enumerate(utf8_blocks(path, encoding, on_position)):
            if number == 0 and looks_binary(block):
                line += block.count(b"\n", 0, block.index(0))
                yield BadRecord(f"{path}, line {line}", "zero bytes: this is not a text file")
                return
            yield decoder.decode(block)
            line += count_lines(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        yield BadRecord(f"{path}, line {line}", UNDECODABLE)


def records(
    file: InputFile, keys: Sequence[str], encoding: str | None, on_position: OnPosition
) -> Iterator[Record]:
    """The texts under `keys` in each line of a JSONL file or each row of a Parquet file."""
    if file.format == "parquet":
        return _parquet_records(file.path, keys, on_position)
    return _jsonl_records(file.path, keys, encoding, on_position)


def first_keys(file: InputFile, encoding: str | None) -> set[str]:
    """The keys of the first sound record, or none: what is wrong with the file shows when it is read."""
    if file.format == "parquet":
        import pyarrow.parquet

        with suppress(pyarrow.ArrowException, OSError, UnicodeDecodeError), open(file.path, "rb") as content:
            return set(pyarrow.parquet.read_schema(content).names)
    if file.format == "jsonl":
        with closing(utf8_blocks(file.path, encoding)) as blocks:
            for line in islice(split_lines(blocks), _LINES_SEARCHED_FOR_KEYS):
                if line is None:
                    break
                with suppress(ValueError):
                    if isinstance(record := from_json(line), dict):
                        return set(record)
    return set()


def _jsonl_records(
    path: str, keys: Sequence[str], encoding: str | None, on_position: OnPosition
) -> Iterator[Record]:
    at_start = True
    for number, line in enumerate(split_lines(utf8_blocks(path, encoding, on_position)), 1):
        if line is None:
            yield BadRecord(f"{path}, line {number}", TOO_LARGE)
            continue
        # Files joined with `cat` have byte-order marks in the middle.
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line:
            continue
        if at_start and (line.startswith(b"[") or line == b"{"):
            raise UserError(
                f"{path}, line {number}: this is one JSON value, not a JSON object on each line; "
                "`jq -c '.[]'` converts an array, and `jq -c .` indented objects"
            )
        at_start = False
        try:
            record = from_json(line, cache_strings="keys")
        except ValueError as error:
            yield BadRecord(f"{path}, line {number}", _json_problem(line, error))
            continue
        if problem := _key_problem(record, keys):
            yield BadRecord(f"{path}, line {number}", problem)
        else:
            yield tuple(map(record.get, keys))


def split_lines(blocks: Iterable[bytes]) -> Iterator[bytes | None]:
    """Each line, or None for one over the limit, as soon as it is over and without holding the rest of it."""
    unfinished = bytearray()
    too_long = False
    for block in blocks:
        head, *later = _cut_at_newlines(block)
        if not too_long:
            unfinished += head
            too_long = len(unfinished) > MAX_RECORD_BYTES
            if too_long:
                unfinished.clear()
                yield None
        if later:
            if not too_long:
                yield bytes(unfinished)
            unfinished, too_long = bytearray(later.pop()), False
            yield from later
    if unfinished:
        yield bytes(unfinished)


def _cut_at_newlines(block: bytes) -> list[bytes]:
    """`block.split(b"\\n")`, which looks at one byte at a time, where `find` looks at many."""
    parts, start = [], 0
    while (end := block.find(b"\n", start)) >= 0:
        parts.append(block[start:end])
        start = end + 1
    return [*parts, block[start:]]


def _json_problem(line: bytes, error: ValueError) -> str:
    try:
        line.decode()
    except UnicodeDecodeError:
        return UNDECODABLE
    reason = str(error).replace("line 1 column", "column")
    return f"the JSON is cut short ({reason})" if "EOF" in reason else f"not valid JSON ({reason})"


def _key_problem(record: Any, keys: Sequence[str]) -> str | None:
    if not isinstance(record, dict):
        return f"the line holds {_JSON_KINDS.get(type(record), 'a number')}, not a JSON object"
    for key in keys:
        if key not in record:
            return f"there is no key {key!r}, only {_some(record)}; {_naming_hint(keys)}"
        if not isinstance(record[key], str):
            return f"{key!r} is {_JSON_KINDS.get(type(record[key]), 'a number')}, not text"
    return None


def _naming_hint(keys: Sequence[str]) -> str:
    return "`prepare --key` names another" if len(keys) == 1 else "`prepare --pair-keys` names others"


def _some(names: Iterable[str]) -> str:
    return str([name[:40] for name in names][:10])


def _parquet_records(path: str, keys: Sequence[str], on_position: OnPosition) -> Iterator[Record]:
    import pyarrow  # Slow to import, and only Parquet needs it.

    try:
        for row, values in enumerate(_parquet_rows(path, keys, on_position), 1):
            if None in values:
                yield BadRecord(f"{path}, row {row}", f"{keys[values.index(None)]!r} is null, not text")
            elif max(map(len, values)) > MAX_RECORD_BYTES:
                yield BadRecord(f"{path}, row {row}", TOO_LARGE)
            else:
                try:
                    yield tuple(map(bytes.decode, values))
                except UnicodeDecodeError:
                    yield BadRecord(f"{path}, row {row}", "the bytes are not valid UTF-8")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _parquet_rows(path: str, keys: Sequence[str], on_position: OnPosition) -> Iterator[tuple[Any, ...]]:
    import pyarrow.parquet

    with open(path, "rb") as file:
        # Without a buffer size, a whole row group is read at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for key in keys:
            _check_text_column(path, table.schema_arrow, key, _naming_hint(keys))
        size, rows_read = os.path.getsize(path), 0
        for group in range(table.num_row_groups):
            layout = table.metadata.row_group(group)
            rows = layout.num_rows * _PARQUET_BATCH_BYTES // max(1, layout.total_byte_size)
            for batch in table.iter_batches(min(max(rows, 1), 1024), [group], list(keys), use_threads=False):
                rows_read += len(batch)
                on_position(size * rows_read // max(1, table.metadata.num_rows))
                columns = [batch.column(key).cast(pyarrow.large_binary()).to_pylist() for key in keys]
                yield from zip(*columns, strict=True)


def _check_text_column(path: str, schema: Any, key: str, hint: str) -> None:
    if schema.names.count(key) != 1:
        raise UserError(f"{path} needs one column {key!r}, but has {_some(schema.names)}; {hint}")
    column_type = schema.field(key).type
    if str(column_type).startswith("dictionary"):
        column_type = column_type.value_type
    if str(column_type).removeprefix("large_").removesuffix("_view") not in ("string", "binary"):
        raise UserError(f"{path}: the column {key!r} holds {column_type}, not text")
