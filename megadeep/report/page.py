"""Assembles the report in one HTML file. The tables are written here, and page.js draws the plots."""

import json
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from statistics import median_high

from plotly.offline import get_plotlyjs

from megadeep.checkpoint.url import Location
from megadeep.errors import UserError
from megadeep.report import curves, layers, tables
from megadeep.report.curves import WINDOWS, Json
from megadeep.report.groups import Group, grouped, split
from megadeep.report.logs import SIGNALS, read_layers
from megadeep.report.shapes import CLOSE, Size, at_best_rates, equal_sizes
from megadeep.report.summary import Run, read_runs
from megadeep.report.tables import text

_OPENING = '<!DOCTYPE html>\n<meta charset="utf-8">\n<meta name="generator" content="megadeep report">\n'
# The browser itself then refuses any request to the network.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_TITLES = {
    "loss": "training loss",
    "valid_loss": "validation loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "tokens_per_second": "tokens per second",
    "mfu": "model FLOPs utilisation",
    "peak_memory": "peak memory, in bytes",
}
_AXES = {"step": "steps", "tokens": "tokens", "flops": "FLOPs", "seconds": "training time"}
_MOST_EVENTS, _MOST_PANELS = 200, 60
_MOST_SHOWN = 10  # groups in the plots at first, which is as many as there are colours
_FEW_RUNS = 3  # The page of so few opens with their details, and with nothing smoothed or cut off.


def write_report(folders: Sequence[Location], out: Path) -> list[Run]:
    """Writes the report to `out` atomically, and returns its runs. It overwrites only an earlier report."""
    scratch = out.parent / f".{out.name}.{os.getpid()}"
    try:
        if os.path.lexists(out) and not _is_report(out):
            raise UserError(f"{out} exists and is not a megadeep report; choose another --out")
        page = "\n".join(_page(runs := read_runs(folders)))
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_text(page, encoding="utf-8")
            scratch.replace(out)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None
    return runs


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()


def _page(runs: Sequence[Run]) -> Iterator[str]:
    groups, own = grouped(runs), files(__package__)
    title = ", ".join(run.name for run in runs) if len(runs) <= _FEW_RUNS else f"{len(runs)} runs"
    yield f'{_OPENING}<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield f"<title>{text(title)}</title>\n<style>{(own / 'page.css').read_text('utf-8')}</style>"
    yield "<h1>megadeep report</h1>"
    for run in runs:
        if run.expert_loads and (warning := run.expert_loads.warning):
            yield f'<p class="lost">{text(run.name)}: {text(warning)}.</p>'
    compares = len(runs) > 1 and any(group.loss for group in groups)
    if compares:
        yield f"<h2>Ranking</h2>{tables.ranking(groups)}"
        yield "<p>Runs that differ only in their seed share a row, whose figures are means over those that "
        yield "have finished. A row with a seed that collapsed or diverged is ranked after the others.</p>"
        yield from map(_depth_section, equal_sizes(groups))
    else:
        yield from _runs_section(runs)

    keys, maps = curves.panel_keys(runs), {run: read_layers(run.logs.folder, len(runs)) for run in runs}
    lines, profiles = curves.group_lines(groups, keys[:_MOST_PANELS]), layers.profiles(groups, maps)
    yield f"<section>{_controls(groups, lines)}"
    yield from _curves_section(keys, runs)
    yield from _metrics_section(groups)
    yield from _profiles_section(profiles)
    yield "</section>"

    if compares:
        yield from _runs_section(runs)
    if differing := tables.settings(runs):
        yield f"<h2>Settings that differ</h2>{differing}"
    yield "<h2>Each run</h2>"
    if profiles and len(runs) > 1:
        yield "<p>The heat maps of one statistic have the same colour scale in all runs.</p>"
    for number, run in enumerate(runs):
        yield f'<details id="run-{number}"{" open" * (len(runs) <= _FEW_RUNS)}>'
        yield from _run_section(run, maps)
        yield "</details>"
    data = {"lines": lines, "profiles": profiles, "scales": layers.colour_scales(maps)}
    yield f'<script id="data" type="application/json">{_as_json(data)}</script>'
    yield f"<script>{get_plotlyjs()}</script>\n<script>{(own / 'page.js').read_text('utf-8')}</script>"


def _depth_section(size: Size) -> str:
    counts = [point.parameters for point in size.points]
    lines = [
        {"name": name, "points": [[each.depth, *each.loss, each.group.name] for each in points]}
        for name, points in size.lines.items()
    ]
    measure = tables.MEASURES[size.points[0].group.measure]
    following = f" These settings also differ between the shapes: {', '.join(size.following)}."
    return (
        f"<h2>Depth at equal size: {min(counts):,} to {max(counts):,} parameters</h2>"
        f"{_plot(f'final {measure}', 'depth', lines=lines)}{tables.shapes(size)}"
        f"<p>Each shape is shown at its best learning rate, with bars from the lowest seed to the highest. "
        f"Sizes within {CLOSE - 1:.0%} count as equal.{following * bool(size.following)}</p>"
    )


def _controls(groups: Sequence[Group], lines: Sequence[Json]) -> str:
    """The menus, and the legend whose boxes choose what the plots below them show."""

    def menu(label: str, name: str, options: dict, chosen: object) -> str:
        items = (
            f'<option value="{key}"{" selected" * (key == chosen)}>{each}' for key, each in options.items()
        )
        return f'<label>{label} <select name="{name}">{"".join(items)}</select></label>'

    runs = [run for group in groups for run in group.runs]
    is_many, length = len(runs) > _FEW_RUNS, median_high(len(run.logs.steps) for run in runs)
    window = max(each for each in WINDOWS if each == 1 or (is_many and each <= length / 10))
    menus = [
        menu("x-axis", "axis", _AXES, "step"),
        menu(
            "smoothing", "window", {n: f"mean of {n:,} steps" if n > 1 else "none" for n in WINDOWS}, window
        ),
        menu(
            "loss axes fit",
            "skip",
            {0: "all steps", 0.2: "the last 80%", 0.5: "the last half"},
            0.2 * is_many,
        ),
    ]
    if any(line["role"] == "mean" for line in lines):
        menus.append(menu("seeds", "seeds", {"mean": "mean and range", "seed": "each run"}, "mean"))
    if any(line["role"] == "lost" for line in lines):
        menus.append(menu("dotted runs", "lost", {"leave": "may leave", "fit": "must fit"}, "leave"))
    if len(groups) > 1:
        menus += [f'<button type="button" name="{name}">show {name}</button>' for name in ("all", "none")]
    drawn, boxes = {groups[line["group"]]: line["group"] for line in lines}, []
    shown = list(drawn) if len(drawn) <= _MOST_SHOWN else at_best_rates(list(drawn))[:_MOST_SHOWN]
    for group, number in drawn.items():
        box = f'<input type="checkbox" value="{number}"{" checked" * (group in shown)}>'
        lost = ", ".join(sorted({run.state for run in group.runs if run.is_lost}))
        boxes.append(f'<label>{box}{tables.swatch(number, group.name)} <b class="lost">{lost}</b></label>')
    legend = f'<div id="legend">{"".join(boxes)}</div>'
    return f'<form id="controls" autocomplete="off"><p>{"".join(menus)}</p>{legend}</form>'


def _curves_section(keys: Sequence[str], runs: Sequence[Run]) -> Iterator[str]:
    if not keys:
        yield "<p>No step has been logged yet.</p>"
        return
    yield '<h2>Curves</h2><div class="grid">'
    for key in keys[:_MOST_PANELS]:
        yield _plot(_TITLES.get(key) or key.replace("valid_loss/", "validation loss: ", 1), "curve", key=key)
    yield "</div>"
    if left_out := keys[_MOST_PANELS:]:
        yield f"<p>There is no room for these plots: {text(', '.join(left_out))}.</p>"
    if any(run.is_lost for run in runs):
        yield "<p>A run that collapsed, diverged or failed is a dotted line, which may leave the plot.</p>"
    if any(run.logs.events_of("phase") for run in runs):
        yield "<p>Each numbered vertical line marks the start of a phase.</p>"


def _metrics_section(groups: Sequence[Group]) -> Iterator[str]:
    """Keys such as `benchmark/a` and `benchmark/b` are a family, whose final values also share a plot."""
    keys = list(dict.fromkeys(key for group in groups for run in group.runs for key in run.metrics))
    if not keys:
        return
    yield '<h2>Final values of other metrics</h2><div class="grid">'
    for family in split((key for key in keys if "/" in key), lambda key: key.partition("/")[0]):
        if len(family) > 1:
            lines = [
                {
                    "group": number,
                    "name": group.name,
                    "values": [tables.metric_spread(group, key) for key in family],
                }
                for number, group in enumerate(groups)
                if not all(run.is_lost for run in group.runs)
            ]
            names = [key.partition("/")[2] for key in family]
            yield _plot(family[0].partition("/")[0], "family", names=names, lines=lines)
    yield f"</div>{tables.final_metrics(groups, keys)}"


def _profiles_section(profiles: Sequence[Json]) -> Iterator[str]:
    stacks = list(dict.fromkeys(each["stack"] for each in profiles))
    for stack in stacks:
        yield f'<h2>The {text(stack)}\'s layers at the last monitored step</h2><div class="grid">'
        yield from (_plot(signal, "profile", stack=stack, signal=signal) for signal in SIGNALS)
        yield "</div>"


def _runs_section(runs: Sequence[Run]) -> Iterator[str]:
    yield f"<h2>Runs</h2>{tables.summary(runs)}"
    for note in dict.fromkeys(note for run in runs for note in run.cost.notes):
        yield f"<p>* {text(', '.join(run.name for run in runs if note in run.cost.notes))}: {text(note)}.</p>"


def _run_section(run: Run, maps: layers.Layers) -> Iterator[str]:
    name, state = text(run.name), text(": ".join(filter(None, (run.state, run.reason))))
    yield f'<summary><h3>{name}</h3> <span class="{"lost" * run.is_lost}">{state}</span></summary>'
    for stack, found in maps[run].items():
        heat = layers.heat_map(found)
        yield '<div class="grid narrow">'
        for signal, rows in heat["signals"].items():
            yield _plot(f"{stack}: log₁₀ {signal}", "heat", signal=signal, steps=heat["steps"], rows=rows)
        yield "</div>"
    if not maps[run]:
        yield "<p>No layer statistics were logged; see <code>monitor.layers_every</code>.</p>"
    if loads := run.expert_loads:
        yield f'<h4>Load of the experts in {loads.period}</h4><div class="grid">'
        for stack, each in loads.stacks.items():
            yield _plot(f"{stack}: each expert's load over the mean", "loads", **layers.load_map(each))
        yield "</div>"
    if use := run.logs.layer_use:
        yield f"<h4>Use of the layers at step {use.step:,}</h4>"
        yield f"<p>The loss is {use.loss:.4f} on {use.tokens:,} tokens. "
        yield 'An open circle means that skipping the layer lowers the loss.</p><div class="grid">'
        stacks = layers.layer_use(use)
        yield _plot("rise in loss with the layer skipped", "use", figure="rises", stacks=stacks)
        yield _plot(
            "angle between its normal and skipped outputs, in degrees", "use", figure="angles", stacks=stacks
        )
        yield "</div>"
    if events := [event for event in run.logs.events if event["event"] not in ("save", "upload")]:
        cut = f", the last {_MOST_EVENTS} of {len(events):,}" if len(events) > _MOST_EVENTS else ""
        yield f"<h4>Events other than saves and uploads{cut}</h4>{tables.events(events[-_MOST_EVENTS:])}"


def _plot(title: str, kind: str, **arguments: object) -> str:
    """A place for page.js's plot of this kind, which it draws once the reader scrolls to it."""
    data = f'<script type="application/json">{_as_json(arguments)}</script>'
    return f'<figure data-kind="{kind}"><figcaption>{text(title)}</figcaption><div></div>{data}</figure>'


def _as_json(value: object) -> str:
    """With each `<` escaped, no text from a run can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
