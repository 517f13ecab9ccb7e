"""The documents or sentence pairs in a text, JSONL or Parquet file, read as a stream."""

import json
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

from pydantic_core import from_json

from megadeep.data.examples.records import FORMS
from megadeep.data.text import decoding
from megadeep.data.text.decoding import BAD_BYTES, OnPosition, TextFile, looks_binary
from megadeep.data.text.files import InputFile
from megadeep.data.text.foreign import READ_AS_TOKENS
from megadeep.errors import UserError

TOO_LARGE = f"the record is larger than the limit of {decoding.MAX_RECORD_BYTES // 2**20} MiB"
_ENCODING = "--encoding (data.encoding in training)"
UNDECODABLE = f"the bytes are not valid text; save the file as UTF-8, or give its {_ENCODING}"
BINARY = (
    f"zero bytes: this is not a text file. If it is UTF-16 or UTF-32 with no byte-order mark, give its "
    f"{_ENCODING}, such as utf-16-le. If it is already tokenised, {READ_AS_TOKENS}"
)

_Read = TypeVar("_Read")
_PARQUET_BATCH_BYTES = 2**22
_LINES_SEARCHED_FOR_KEYS = 100
_GAP = re.compile(r"\s*(\[\s*\]|[\[,\]])\s*")  # around the items of an array
_DECODER = json.JSONDecoder()
_JSON_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object", str: "a string"}


@dataclass(frozen=True)
class BadRecord:
    place: str
    problem: str

    @classmethod
    def at(cls, file: TextFile, problem: str, lines_later: int = 0) -> "BadRecord":
        return cls(f"{file.path}, line {file.line + lines_later}", problem)

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}"


Record = tuple[str, ...] | BadRecord
"""A document's one text, or a sentence pair's two."""


def text_parts(file: TextFile) -> Iterator[str | BadRecord]:
    """The one document of a text file, in parts. A bad record ends it."""
    for number, block in enumerate(file.blocks()):
        bad, problem = ("\0", BINARY) if number == 0 and looks_binary(block) else (BAD_BYTES, UNDECODABLE)
        if bad in block:
            yield BadRecord.at(file, problem, block.count("\n", 0, block.index(bad)))
            return
        yield block


def records(
    file: InputFile, keys: Sequence[str], encoding: str | None, on_position: OnPosition
) -> Iterator[Record]:
    """The texts under `keys` in each line of a JSONL file or each row of a Parquet file."""
    if file.format == "parquet":
        return _parquet_records(file.path, keys, on_position)
    return _jsonl_records(TextFile(file.path, encoding, on_position), lambda line: _texts_in_line(line, keys))


def whole_records(
    file: InputFile, encoding: str | None, on_position: OnPosition, read: Callable[[dict[str, Any]], _Read]
) -> Iterator[_Read | BadRecord]:
    """Yields `read(record)` for each line or row, or a `BadRecord` if `read` raises ValueError."""

    def tried(record: dict[str, Any] | str) -> _Read | str:
        try:
            return record if isinstance(record, str) else read(record)
        except ValueError as error:
            return str(error)

    if file.format != "parquet":
        text = TextFile(file.path, encoding, on_position)
        yield from _jsonl_records(text, lambda line: tried(_object_in_line(line)[0]))
        return
    with _parquet_file(file.path) as table:
        batches = _batches(table, file.path, None, on_position)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        for number, found in enumerate(map(tried, map(_without_nulls, rows)), 1):
            yield BadRecord(f"{file.path}, row {number}", found) if isinstance(found, str) else found


def _without_nulls(value: Any) -> Any:
    """Drops null fields at any depth. Parquet fills in a null for each field that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def first_keys(file: InputFile, encoding: str | None) -> set[str]:
    """The keys of the first sound record, or none: what is wrong with it shows when the file is read."""
    if file.format == "parquet":
        with _parquet_file(file.path) as table:
            return set(table.schema_arrow.names)
    with closing(_json_texts(TextFile(file.path, encoding))) as lines:
        for line in islice(iter(lambda: next(lines, None), None), _LINES_SEARCHED_FOR_KEYS):
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    return set(record)
    return set()


def _jsonl_records(file: TextFile, read: Callable[[str], _Read | str]) -> Iterator[_Read | BadRecord]:
    """`read` gives a line's record, or what is wrong with it."""
    if looks_binary(file.head()[1][:64]):
        raise UserError(f"{file.path} holds {BINARY}")
    at_start = True
    for line in _json_texts(file):
        if line is None:
            yield BadRecord.at(file, TOO_LARGE)
        elif line and not line.isspace():
            if at_start and line.strip() == "{":
                raise UserError(
                    f"{file.path}, line {file.line}: this is one JSON value, not a JSON object on each line "
                    "or an array of them; `jq -c .` converts indented objects"
                )
            at_start = False
            record = read(line)
            yield BadRecord.at(file, record) if isinstance(record, str) else record


def _json_texts(file: TextFile) -> Generator[str | None, None, None]:
    """Each line, or each item of the one array that the file is."""
    return _array_items(file) if file.head()[1].lstrip().startswith("[") else file.lines()


def _array_items(file: TextFile) -> Generator[str, None, None]:
    """Yields the items of a JSON array one at a time, and sets `file.line` to where each begins."""
    text, at, before, file.line = "", 0, "[", 1
    with closing(replace(file).blocks()) as blocks:
        while not ((gap := _GAP.match(text, at)) and gap[1].endswith("]")):
            try:
                if not gap or gap[1] != before:
                    raise json.JSONDecodeError("a comma is missing", text, at)
                stop = _DECODER.raw_decode(text, gap.end())[1]
            except (json.JSONDecodeError, RecursionError) as error:
                more = "".join(islice(blocks, 1 + (len(text) - at) // decoding.BLOCK_BYTES))
                if not more or len(text) - at > decoding.MAX_RECORD_BYTES:
                    line = file.line + text.count("\n", at, getattr(error, "pos", at))
                    problem = "the JSON array is cut or not valid, or an item is over the limit of 64 MiB"
                    raise UserError(f"{file.path}, line {line}: {problem}") from None
                text, at = text[at:] + more, 0
                continue
            file.line += gap[0].count("\n")
            yield text[gap.end() : stop]
            file.line, at, before = file.line + text.count("\n", gap.end(), stop), stop, ","
        if any(rest.strip() for rest in chain([text[gap.end() :]], blocks)):
            raise UserError(f"{file.path}, line {file.line}: more follows the end of the JSON array")


def _object_in_line(line: str) -> tuple[dict[str, Any] | str, bool]:
    """The object, or what is wrong with the line; and whether all its escapes are known to be sound."""
    if BAD_BYTES in line:
        return UNDECODABLE, False
    try:
        record, escapes_are_sound = from_json(line.strip(), cache_strings="keys"), True
    except ValueError as error:
        try:  # The slower parser lets a lone surrogate pass, which matters only in the fields that are used.
            record, escapes_are_sound = json.loads(line), False
        except (ValueError, RecursionError):
            reason = str(error).replace("line 1 column", "column")
            return f"{'the JSON is cut short' if 'EOF' in reason else 'not valid JSON'} ({reason})", False
    if not isinstance(record, dict):
        return f"the line holds {_JSON_KINDS.get(type(record), 'a number')}, not a JSON object", False
    return record, escapes_are_sound


def _texts_in_line(line: str, keys: Sequence[str]) -> tuple[str, ...] | str:
    """The texts, or what is wrong with the line."""
    record, escapes_are_sound = _object_in_line(line)
    if isinstance(record, str):
        return record
    for key in keys:
        if key not in record and key not in (record := dict(_fields(record)) | record):
            hint = f"{_naming_hint(keys)}, and fine-tuning takes {FORMS}"
            return f"there is no key {key!r}, only {_some(dict(_fields(record)))}; {hint}"
        if not isinstance(text := record[key], str):
            return f"{key!r} is {_JSON_KINDS.get(type(text), 'a number')}, not text"
        if not escapes_are_sound and (half := re.search("[\ud800-\udfff]", text)):
            return f"{key!r} holds the escape {half[0]!a}, which is half of a surrogate pair"
    return tuple(map(record.__getitem__, keys))


def _fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not an object, under its dotted key."""
    for key, value in record.items():
        yield from _fields(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _naming_hint(keys: Sequence[str]) -> str:
    if len(keys) == 1:
        return "`prepare --key` or data.key names another"
    return "`prepare --pair-keys` or data.pair_keys names others"


def _some(names: Iterable[str]) -> str:
    return str([name[:40] for name in names][:10])


@contextmanager
def _parquet_file(path: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} is Parquet, and reading that needs pyarrow: `pip install pyarrow`") from None
    try:
        with open(path, "rb") as file:
            # Without a buffer size, a whole row group is read at once.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _parquet_records(path: str, keys: Sequence[str], on_position: OnPosition) -> Iterator[Record]:
    for row, values in enumerate(_parquet_rows(path, keys, on_position), 1):
        if None in values:
            yield BadRecord(f"{path}, row {row}", f"{keys[values.index(None)]!r} is null, not text")
        elif max(map(len, values)) > decoding.MAX_RECORD_BYTES:
            yield BadRecord(f"{path}, row {row}", TOO_LARGE)
        else:
            try:
                yield tuple(map(bytes.decode, values))
            except UnicodeDecodeError:
                yield BadRecord(f"{path}, row {row}", "the bytes are not valid UTF-8")


def _parquet_rows(path: str, keys: Sequence[str], on_position: OnPosition) -> Iterator[tuple[Any, ...]]:
    with _parquet_file(path) as table:
        for key in keys:
            _check_text_column(path, _flattened([], table.schema_arrow).schema, key, _naming_hint(keys))
        for batch in _batches(table, path, list(keys), on_position):
            columns = _flattened([batch], batch.schema)
            yield from zip(*(columns[key].cast("large_binary").to_pylist() for key in keys), strict=True)


def _batches(table: Any, path: str, columns: list[str] | None, on_position: OnPosition) -> Iterator[Any]:
    size, rows_read = os.path.getsize(path), 0
    for group in range(table.num_row_groups):
        layout = table.metadata.row_group(group)
        rows = layout.num_rows * _PARQUET_BATCH_BYTES // max(1, layout.total_byte_size)
        for batch in table.iter_batches(min(max(rows, 1), 1024), [group], columns, use_threads=False):
            rows_read += len(batch)
            on_position(size * rows_read // max(1, table.metadata.num_rows))
            yield batch


def _flattened(batches: list[Any], schema: Any) -> Any:
    """A table in which each field of a struct is a column with a dotted name."""
    import pyarrow

    table = pyarrow.Table.from_batches(batches, schema)
    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _check_text_column(path: str, schema: Any, key: str, hint: str) -> None:
    if schema.names.count(key) != 1:
        raise UserError(f"{path} needs one column {key!r}, but has {_some(schema.names)}; {hint}")
    column_type = schema.field(key).type
    if str(column_type).startswith("dictionary"):
        column_type = column_type.value_type
    if str(column_type).removeprefix("large_").removesuffix("_view") not in ("string", "binary"):
        raise UserError(f"{path}: the column {key!r} holds {column_type}, not text")
