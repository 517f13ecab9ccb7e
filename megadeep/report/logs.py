"""Reads a run's logs, even while it trains, and thins them to what a plot can show."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from megadeep.checkpoint.url import Location
from megadeep.errors import UserError
from megadeep.report.layer_use import LayerUse, read_layer_use

CURVES = ("loss", "valid_loss", "grad_norm", "lr", "tokens_per_second")
SIGNALS = ("grad_norm", "activation_variance", "branch_ratio", "update_ratio")
AXES = ("step", "tokens", "hours of training")
WINDOWS = (1, 10, 100, 1000)  # of smoothing, in steps
_NOISY = ("loss", "grad_norm", "tokens_per_second")
_NAMED_LOSS = re.compile(rb'"valid_loss/(?:[^"\\]|\\.)*"')
_CURVE_BINS = 2000
_MOST_COLUMNS, _LEAST_COLUMNS, _MOST_CELLS = 400, 20, 150_000  # of a heat map
Record = dict[str, Any]


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class LayerMap(NamedTuple):
    steps: list[int]
    signals: dict[str, np.ndarray]  # [layer, step]


@dataclass(frozen=True)
class RunLogs:
    curves: dict[str, Curve]
    layers: dict[str, LayerMap]  # by stack
    events: list[Record]
    last_step: int
    layer_use: LayerUse | None
    smoothed: dict[str, dict[int, np.ndarray]]  # by curve and window, at the curve's steps
    axes: dict[str, Curve]  # the tokens and the hours, by step

    @property
    def phases(self) -> dict[int, object]:
        """Maps the step after which each later phase begins to that phase's number."""
        return {event["step"]: event.get("phase", "") for event in self.events if event["event"] == "phase"}

    def places(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        """Where these steps lie on each of `AXES`."""
        known = {
            name: np.interp(steps, *axis) if len(axis.steps) else steps * 0
            for name, axis in self.axes.items()
        }
        return {"step": steps} | known


def read_run(folder: Location) -> RunLogs:
    if not (folder / "events.jsonl").is_file() and not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} is not a run folder: it has neither metrics.jsonl nor events.jsonl")
    try:
        columns = _read_metrics(folder / "metrics.jsonl")
        steps, drawn = columns["step"], [name for name in columns if name.partition("/")[0] in CURVES]
        curves = {name: thinned(steps, columns[name]) for name in drawn}
        smoothed = {name: _smoothed(_known(steps, columns[name]), curves[name].steps) for name in _NOISY}
        tokens = np.where(np.isnan(columns["tokens_read"]), columns["tokens"], columns["tokens_read"])
        hours = np.nancumsum(columns["step_seconds"]) / 3600
        axes = {name: _known(steps, values) for name, values in zip(AXES[1:], (tokens, hours), strict=True)}
        events = _read_events(folder)
        last_step = int(np.nanmax(steps, initial=0) or max((event["step"] for event in events), default=0))
        layers = _read_layers(folder / "layers.jsonl")
        return RunLogs(curves, layers, events, last_step, read_layer_use(folder), smoothed, axes)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def thinned(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Thins a curve to its ends and the lowest and highest point of each bin, so that no spike is lost."""
    steps, values = _known(steps, values)
    if len(values) <= 2 * _CURVE_BINS:
        return Curve(steps, values)
    width = -(-len(values) // _CURVE_BINS)
    bins = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = width * np.arange(len(bins))
    kept = np.unique([0, len(values) - 1, *(starts + bins.argmin(axis=1)), *(starts + bins.argmax(axis=1))])
    return Curve(steps[kept], values[kept])


def _known(steps: np.ndarray, values: np.ndarray) -> Curve:
    known = np.isfinite(values) & np.isfinite(steps)
    return Curve(steps[known], values[known])


def _smoothed(whole: Curve, steps: np.ndarray) -> dict[int, np.ndarray]:
    """Returns moving averages at `steps`, for each window. It needs the whole curve, not a thinned one."""
    stops, sums = whole.steps.searchsorted(steps, side="right"), np.append(0, whole.values.cumsum())
    counts = {window: np.clip(stops, 1, window) for window in WINDOWS[1:]}
    means = {window: (sums[stops] - sums[stops - count]) / count for window, count in counts.items()}
    return {1: whole.values[stops - 1]} | means


def _read_metrics(path: Location) -> dict[str, np.ndarray]:
    content = path.read_bytes() if path.is_file() else b""
    names = ["step", "tokens", "tokens_read", "step_seconds", *CURVES]
    for quoted in dict.fromkeys(_NAMED_LOSS.findall(content)):
        with suppress(ValueError):
            names.append(json.loads(quoted))
    schema = pa.schema([(name, pa.float64()) for name in dict.fromkeys(names)])
    end = content.rfind(b"\n") + 1
    if _parsed(content[end:]) is not None:
        end = len(content)
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        whole_lines = pa.BufferReader(memoryview(content)[:end])
        table = pyarrow.json.read_json(whole_lines, parse_options=options) if end else schema.empty_table()
    except pa.ArrowInvalid as error:
        with path.open("rb") as file:
            for _ in _records(file, path):  # It names the line, if that is not JSON.
                pass
        raise UserError(f"{path} cannot be read: {error}") from None
    return {name: table[name].to_numpy() for name in schema.names}


def _read_events(folder: Location) -> list[Record]:
    if not (path := folder / "events.jsonl").is_file():
        return []
    with path.open("rb") as file:
        return [record for record in _records(file, path) if isinstance(record.get("event"), str)]


def _read_layers(path: Location) -> dict[str, LayerMap]:
    if not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            columns = list(_sampled_steps(file, path))
        maps = {}
        for stack in dict.fromkeys(str(row["stack"]) for column in columns[:1] for row in column):
            cells = [[[row[s] for s in SIGNALS] for row in rows if row["stack"] == stack] for rows in columns]
            signals = dict(zip(SIGNALS, np.array(cells, dtype=float).T, strict=True))
            maps[stack] = LayerMap([rows[0]["step"] for rows in columns], signals)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} does not hold layer signals ({type(error).__name__}: {error})") from None
    return maps


def _sampled_steps(file: BinaryIO, path: Location) -> Iterator[list[Record]]:
    """Yields the layers' records of evenly spaced steps. It seeks, so the file's size does not matter."""

    def steps() -> Iterator[list[Record]]:
        return (list(rows) for _, rows in groupby(_records(file, path), lambda record: record["step"]))

    in_order, size = steps(), path.stat().st_size
    if not (first := next(in_order, None)):
        return
    yield first
    step_bytes = file.tell()
    count = min(_MOST_COLUMNS, max(_LEAST_COLUMNS, _MOST_CELLS // len(first)))
    if size < 2 * count * step_bytes:
        yield from (rows for rows in in_order if len(rows) == len(first))
        return
    for offset in np.linspace(0, size - 2 * step_bytes, count, dtype=np.int64)[1:].tolist():
        file.seek(offset)
        file.readline()
        if rows := next((rows for rows in steps() if len(rows) == len(first)), None):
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
