"""Assembles the report's tables and plots into one HTML file."""

import html
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from megadeep.checkpoint import upgrade
from megadeep.checkpoint.url import Location
from megadeep.errors import UserError
from megadeep.report.curves import CONTROLS, curves_figure
from megadeep.report.figures import layer_use_figure, layers_figure
from megadeep.report.logs import AXES, WINDOWS, Curve, Record, RunLogs, read_run
from megadeep.report.settings import differing_settings
from megadeep.text import printable

_OPENING = '<!DOCTYPE html>\n<meta charset="utf-8">\n<meta name="generator" content="megadeep report">\n'
_STYLE = """body { font: 15px system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } h2, td:last-child { overflow-wrap: anywhere }
td, th { text-align: left; padding: 3px 14px 3px 0; border-bottom: 1px solid #ddd; white-space: nowrap }
td:first-child, td:last-child { white-space: normal }
td { vertical-align: top } .settings td + td { white-space: pre-line; overflow-wrap: anywhere }
.settings td:first-child { white-space: nowrap } label { margin-right: 2em }"""
_NO_OUTSIDE_LINKS = {"displaylogo": False, "showSendToCloud": False}
_MOST_EVENTS = 200
_NOT_SHOWN = ("step", "time", "event", "stages", "config", "data")
_SHOWN_OF_A_START = ("version", "layout", "device", "precision", "kernels", "optimizer")


def write_report(folders: Sequence[Location], out: Path) -> None:
    """Writes the report to `out` atomically. It overwrites an earlier report, but no other file."""
    scratch = out.parent / f".{out.name}.{os.getpid()}"
    try:
        if os.path.lexists(out) and not _is_report(out):
            raise UserError(f"{out} exists and is not a megadeep report; choose another --out")
        runs = {name: read_run(folder) for name, folder in _named(folders).items()}
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_text("\n".join(_page(runs)), encoding="utf-8")
            scratch.replace(out)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()


def _named(folders: Sequence[Location]) -> dict[str, Location]:
    """Names each run by its URL, or by its path without the leading folders that all paths share."""
    paths = {folder: Path(os.path.abspath(folder)) for folder in folders if isinstance(folder, Path)}
    shared = os.path.commonpath([path.parent for path in paths.values()] or [Path("/")])
    return {
        printable(str(paths[folder].relative_to(shared) if isinstance(folder, Path) else folder)): folder
        for folder in folders
    }


def _page(runs: dict[str, RunLogs]) -> Iterator[str]:
    yield f"{_OPENING}<title>{html.escape(', '.join(runs))}</title>\n<style>{_STYLE}</style>"
    yield f"<script>{get_plotlyjs()}</script>\n<h1>megadeep report</h1>"
    header = ["run", "parameters", "ranks", "step", "loss", "validation loss", "rolled back", "last event"]
    yield _table(header, [[name, *_summary(logs)] for name, logs in runs.items()])
    windows = (f'<option value="{n}">{f"mean of {n:,} steps" if n > 1 else "none"}' for n in WINDOWS)
    yield CONTROLS.format(axes="".join(f"<option>{axis}" for axis in AXES), windows="".join(windows))
    yield _embedded(curves_figure(runs), "curves")
    if any(logs.phases for logs in runs.values()):
        yield "<p>Each numbered dotted line marks the start of a phase.</p>"
    if settings := differing_settings(runs):
        yield f'<h3>Settings that differ</h3><div class="settings">{_table(["key", *runs], settings)}</div>'
    for name, logs in runs.items():
        yield f"<h2>{html.escape(name)}</h2>"
        for stack, layers in logs.layers.items():
            yield f"<h3>{html.escape(printable(stack))} layers</h3>{_embedded(layers_figure(layers))}"
        if not logs.layers:
            yield "<p>No layer statistics were logged; see <code>monitor.layers_every</code>.</p>"
        if use := logs.layer_use:
            yield f"<h3>Use of the layers at step {use.step:,}</h3>"
            yield (
                f"<p>The loss is {use.loss:.4f} on {use.tokens:,} tokens. "
                "An open circle means that skipping the layer lowers the loss.</p>"
            )
            yield _embedded(layer_use_figure(use))
        events = [event for event in logs.events if event["event"] not in ("save", "upload")]
        cut = f", the last {_MOST_EVENTS} of {len(events):,}" if len(events) > _MOST_EVENTS else ""
        yield f"<h3>Events other than saves and uploads{cut}</h3>"
        yield _table(["step", "time", "event", "details"], list(map(_event_row, events[-_MOST_EVENTS:])))


def _summary(logs: RunLogs) -> list[object]:
    start = next((event for event in reversed(logs.events) if event["event"] == "start"), {})
    counts = [start.get("parameters"), start.get("ranks"), logs.last_step]
    return [
        *(f"{count:,}" if isinstance(count, int) else "" for count in counts),
        *(_latest(logs.curves[key], logs.last_step) for key in ("loss", "valid_loss")),
        _given_up(logs.events),
        logs.events[-1]["event"] if logs.events else "",
    ]


def _given_up(events: list[Record]) -> str:
    """Says how many steps and sequences the run's rollbacks have discarded."""
    rollbacks = [event for event in events if event["event"] == "rollback"]
    counted = [event for event in map(upgrade.event, events) if "samples_given_up" in event]
    try:
        steps = sum(event["step"] - event["to_step"] for event in rollbacks)
        samples = counted[-1]["samples_given_up"] if counted else 0
        return f"{steps:,} steps, {samples:,} sequences" if steps or samples else "nothing"
    except (KeyError, TypeError, ValueError):  # Someone else's line.
        return ""


def _latest(curve: Curve, last_step: int) -> str:
    if not len(curve.steps):
        return ""
    return f"{curve.values[-1]:.4f}" + (
        f" at step {curve.steps[-1]:,.0f}" if curve.steps[-1] < last_step else ""
    )


def _event_row(event: Record) -> list[object]:
    shown = {key: value for key, value in event.items() if key not in _NOT_SHOWN and value not in ({}, None)}
    if event["event"] == "start":
        shown = {key: value for key, value in shown.items() if key in _SHOWN_OF_A_START}
    when = str(event.get("time", "")).replace("T", " ").replace("+00:00", " UTC")
    return [f"{event['step']:,}", when, event["event"], "; ".join(map(_detail, shown, shown.values()))]


def _detail(key: str, value: object) -> str:
    if key == "changes" and isinstance(value, dict):
        return f"changes {', '.join(value)}"
    if isinstance(value, dict):
        return f"{key}: " + ", ".join(f"{name} {each}" for name, each in value.items())
    return f"{key.replace('_', ' ')}: {f'{value:.4g}' if isinstance(value, float) else value}"


def _table(header: list[str], rows: list[list[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(printable(str(cell)))}</{tag}>" for cell in cells)

    return "\n".join(["<table>", row("th", header), *(row("td", cells) for cells in rows), "</table>"])


def _embedded(figure: go.Figure, name: str | None = None) -> str:
    return figure.to_html(div_id=name, full_html=False, include_plotlyjs=False, config=_NO_OUTSIDE_LINKS)
