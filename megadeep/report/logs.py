"""Reads a run's logs, even while it trains. It imports none of the user's code."""

import codecs
import io
import json
import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from megadeep.checkpoint.manifest import Manifest, read_manifest
from megadeep.checkpoint.store import candidates
from megadeep.checkpoint.url import Location, read_or_empty
from megadeep.errors import ReportedError, UserError
from megadeep.report.layer_use import LayerUse, read_layer_use

SIGNALS = ("grad_norm", "activation_variance", "branch_ratio", "update_ratio")
_MOST_COLUMNS, _LEAST_COLUMNS, _MOST_CELLS = 400, 20, 150_000  # of a heat map; the cells are for all runs
_FIRST_TAIL = 1 << 16  # bytes
Record = dict[str, Any]


class Curve(NamedTuple):
    steps: np.ndarray  # ascending
    values: np.ndarray

    def at(self, step: int) -> float | None:
        """Returns the value that was logged at this step, if there is one."""
        found = self.values[self.steps == step]
        return float(found[0]) if len(found) else None


NO_CURVE = Curve(np.empty(0), np.empty(0))


class LayerMap(NamedTuple):
    steps: list[int]
    signals: dict[str, np.ndarray]  # [layer, step]


@dataclass(frozen=True)
class RunLogs:
    folder: Location
    steps: np.ndarray  # those that metrics.jsonl holds
    curves: dict[str, Curve]  # the finite values of each numeric key
    events: list[Record]
    layer_use: LayerUse | None

    @property
    def last_step(self) -> int:
        """The last step that was logged or, in a run that has trained none, the step that it begins at."""
        return int(self.steps[-1]) if len(self.steps) else self.events[0]["step"] if self.events else 0

    def events_of(self, *kinds: str) -> list[Record]:
        return [event for event in self.events if event["event"] in kinds]

    def curve(self, key: str) -> Curve:
        return self.curves.get(key, NO_CURVE)

    @cached_property
    def manifest(self) -> Manifest | None:
        """The newest checkpoint's manifest, for what the logs do not say. None if it cannot be read."""
        with suppress(ReportedError):
            newest = candidates(str(self.folder))[0]
            return read_manifest(newest).model_copy(update={"tensors": {}})
        return None


def read_run(folder: Location) -> RunLogs:
    """Reads the metrics and the events. A run that has not begun has none of either."""
    try:
        steps, curves = _read_metrics(folder)
        return RunLogs(folder, steps, curves, _read_events(folder), read_layer_use(folder))
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def is_number(value: object) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max  # type: ignore[arg-type]


def _read_metrics(folder: Location) -> tuple[np.ndarray, dict[str, Curve]]:
    content = read_or_empty(folder, "metrics.jsonl")
    columns = _columns_at_once(content) or _columns_by_line(content, folder / "metrics.jsonl")
    steps, from_the_end = np.unique(columns.pop("step")[::-1], return_index=True)
    curves = {}
    for key, column in columns.items():
        values = column[::-1][from_the_end]
        if (finite := np.isfinite(values)).any():
            curves[key] = Curve(steps, values) if finite.all() else Curve(steps[finite], values[finite])
    return steps, curves


def _columns_at_once(content: bytes) -> dict[str, np.ndarray] | None:
    """Returns each numeric key's values, quickly. It gives None if a line is bad or a key changes type."""
    end = content.rfind(b"\n") + 1
    if _parsed(content[end:]) is not None:
        end = len(content)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(memoryview(content)[:end]))
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        columns = {
            key: column.to_numpy().astype(float)
            for key, column in zip(table.column_names, table.columns, strict=True)
            if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        }
    except (pa.ArrowException, ValueError):
        return None
    return columns if "step" in columns and np.isfinite(columns["step"]).all() else None


def _columns_by_line(content: bytes, path: Location) -> dict[str, np.ndarray]:
    lines = content.count(b"\n") + 1
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(lines, math.nan))
    for row, record in enumerate(_records(io.BytesIO(content), path)):
        for key, value in _numbers(record):
            columns[key][row] = value
    used = np.isfinite(columns["step"])
    return {key: column[used] for key, column in columns.items()}


def _numbers(record: Record, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}.")
        elif is_number(value):
            yield prefix + key, value


def _read_events(folder: Location) -> list[Record]:
    if not (path := folder / "events.jsonl").is_file():
        return []
    with path.open("rb") as file:
        return [record for record in _records(file, path) if isinstance(record.get("event"), str)]


def read_layers(folder: Location, runs: int = 1) -> dict[str, LayerMap]:
    """Returns the layers' signals by stack. The more `runs` share the page, the fewer steps it reads."""
    with reading_layers(folder) as path:
        if not path.is_file():
            return {}
        with path.open("rb") as file:
            columns = list(_sampled_steps(file, path, runs))
        maps = {}
        for stack in dict.fromkeys(str(row["stack"]) for column in columns[:1] for row in column):
            cells = [[[row[s] for s in SIGNALS] for row in rows if row["stack"] == stack] for rows in columns]
            signals = dict(zip(SIGNALS, np.array(cells, dtype=float).T, strict=True))
            maps[stack] = LayerMap([rows[0]["step"] for rows in columns], signals)
    return maps


@contextmanager
def reading_layers(folder: Location) -> Iterator[Location]:
    """Yields the path of `layers.jsonl`, and blames that file for what goes wrong."""
    path = folder / "layers.jsonl"
    try:
        yield path
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path} does not hold layer signals ({type(error).__name__}: {error})") from None


def last_steps(path: Location, count: int) -> list[Record]:
    """Returns the records of a log's last `count` steps. It reads only the file's end."""
    if not path.is_file():
        return []
    size, tail = path.stat().st_size, _FIRST_TAIL
    with path.open("rb") as file:
        while True:
            file.seek(max(0, size - tail))
            if tail < size:
                file.readline()
            steps = deque(_steps(file, path), count + 1)  # The first may lack its beginning.
            if tail >= size or len(steps) > count:
                return [row for rows in list(steps)[-count:] for row in rows]
            tail *= 4


def _steps(file: BinaryIO, path: Location) -> Iterator[list[Record]]:
    return (list(rows) for _, rows in groupby(_records(file, path), lambda record: record["step"]))


def _sampled_steps(file: BinaryIO, path: Location, runs: int) -> Iterator[list[Record]]:
    """Yields the layers' records of evenly spaced steps. It seeks, so the file's size does not matter."""
    in_order, size = _steps(file, path), path.stat().st_size
    if not (first := next(in_order, None)):
        return
    yield first
    step_bytes = file.tell()
    count = min(_MOST_COLUMNS, max(_LEAST_COLUMNS, _MOST_CELLS // len(first) // runs))
    if size < 2 * count * step_bytes:
        yield from (rows for rows in in_order if len(rows) == len(first))
        return
    for offset in np.linspace(0, size - 2 * step_bytes, count, dtype=np.int64)[1:].tolist():
        file.seek(offset)
        file.readline()
        if rows := next((rows for rows in _steps(file, path) if len(rows) == len(first)), None):
            yield rows


def _records(file: BinaryIO, path: Location) -> Iterator[Record]:
    """Yields a log's records. It ignores a last line that is only partly written."""
    for line in iter(file.readline, b""):
        if (record := _parsed(line)) is not None:
            yield record
        elif line.endswith(b"\n") and line.strip():
            raise UserError(f"{path}, line {_lines_read(file)}: not a JSON object with a step")


def _lines_read(file: BinaryIO) -> int:
    end = file.tell()
    file.seek(0)
    return sum(1 for _ in takewhile(lambda _: file.tell() <= end, file))


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None
