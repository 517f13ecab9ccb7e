"""Writes the report's tables. Each cell is escaped unless it is `Markup`, so text from a run stays text."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence

from megadeep.checkpoint import upgrade
from megadeep.report.groups import Group, Spread, behind_the_best
from megadeep.report.logs import Record
from megadeep.report.settings import differing_settings
from megadeep.report.shapes import Point, Size
from megadeep.report.summary import LOST, Run
from megadeep.text import printable

MEASURES = {"valid_loss": "validation loss", "mean_loss": "training loss"}
_NOT_SHOWN = ("step", "time", "event", "stages", "config", "data")
_SHOWN_OF_A_START = ("version", "layout", "device", "precision", "kernels", "optimizer")
_COSTS = ["parameters", "active", "tokens", "FLOPs", "training time"]


class Markup(str):
    """HTML that this package has written."""


def text(value: object) -> Markup:
    return value if isinstance(value, Markup) else Markup(html.escape(printable(str(value))))


def swatch(number: int, name: str) -> Markup:
    """A group's name after a sample of its line."""
    return Markup(f'<i data-swatch="{number}"></i>{text(name)}')


def ranking(groups: Sequence[Group]) -> str:
    """One row for each group. A heading parts the groups whose losses cannot be compared."""
    behind, rows = behind_the_best(groups), list[Sequence[object]]()
    yardsticks = list(dict.fromkeys(group.yardstick for group in behind))
    for number, group in enumerate(groups):
        if (
            group.loss
            and len(yardsticks) > 1
            and (not number or groups[number - 1].yardstick != group.yardstick)
        ):
            measure, *sources = group.yardstick
            rows.append([f"{MEASURES[str(measure)]}: {', '.join(filter(None, sources))}"])
        states = Counter(run.state for run in group.runs)
        seeds = Markup("<br>".join(_state(state, f"{count} {state}") for state, count in states.items()))
        difference = "" if group not in behind else f"{behind[group]:+.4f}" if behind[group] else "best"
        name = swatch(number, group.name)
        rows.append([name, seeds, *_loss(group.loss, group), difference, *_group_costs(group)])
    measure = MEASURES[str(yardsticks[0][0])] if len(yardsticks) == 1 else "loss"
    header = ["settings", "runs", f"final {measure}", "lowest to highest", "difference", *_COSTS]
    return _table("ranking", header, rows)


def shapes(size: Size) -> str:
    rows = []
    for name, line in size.lines.items():
        for point in line:
            shape = f"{point.depth} × {point.group.runs[0].settings['model.hidden']}"
            seeds: object = len(point.group.finished)
            if point.group.is_unstable:
                seeds = _state("collapsed", f"{seeds} of {len(point.group.runs)}")
            figures = [*_loss(point.loss, point.group), *_group_costs(point.group)]
            rows.append([name, shape, _best_rate(point), seeds, *figures])
    header = ["settings", "layers × hidden", "best rate", "seeds", "final loss", "lowest to highest", *_COSTS]
    return _table("shapes", header, rows)


def final_metrics(groups: Sequence[Group], keys: Sequence[str]) -> str:
    """The means over each group's finished seeds. A group that has none shows its runs' latest values."""
    rows = []
    for number, group in enumerate(groups):
        if any(spreads := [metric_spread(group, key) for key in keys]):
            mark = "" if group.finished else f" ({group.runs[0].state})"
            name = swatch(number, group.name + mark)
            rows.append([name, *(f"{each.mean:.4g}" if each else "" for each in spreads)])
    return _table("metrics", ["", *keys], rows)


def metric_spread(group: Group, key: str) -> Spread | None:
    return Spread.of(run.metrics.get(key) for run in group.finished or group.runs)


def summary(runs: Sequence[Run]) -> str:
    rows = []
    for number, run in enumerate(runs):
        figures = run.figures
        valid = _number(figures["valid_loss"], ".4f")
        if valid and figures["valid_step"] < figures["step"]:
            valid += f" at step {figures['valid_step']:,}"
        costs = _costs(run, *(figures[key] for key in ("tokens", "flops", "training_seconds")))
        costs[_COSTS.index("FLOPs")] += "*" * bool(run.cost.notes)
        name = Markup(f'<a href="#run-{number}">{text(run.name)}</a>')
        losses = _number(figures["loss"], ".4f"), valid
        step, undone = f"{figures['step']:,}", _given_up(run.logs.events)
        state, seed = _state(run.state, run.state), _number(run.seed, "")
        rows.append([name, state, seed, step, *losses, *costs, _expert_loads(run), undone])
    header = ["run", "state", "seed", "step", "loss", "validation loss", *_COSTS]
    return _table("runs", [*header, "experts' load / mean", "rolled back"], rows)


def settings(runs: Sequence[Run]) -> str | None:
    """The longer of the two lists, keys or runs, goes down the page."""
    if not (differing := differing_settings([(run.logs, run.settings) for run in runs])):
        return None
    rows = [["", *(run.name for run in runs)], *([key, *values] for key, values in differing.items())]
    if len(runs) > max(len(differing), 4):
        rows = [list(column) for column in zip(*rows, strict=True)]
    return _table("settings", rows[0], rows[1:])


def events(shown: Iterable[Record]) -> str:
    return _table("events", ["step", "time", "event", "details"], map(_event_row, shown))


def _state(state: str, words: str) -> Markup:
    return Markup(f'<b class="lost">{words}</b>' if state in LOST else words)


def _loss(loss: Spread | None, group: Group) -> list[str]:
    if loss is None:
        return ["", ""]
    return [f"{loss.mean:.4f}", f"{loss.low:.4f} to {loss.high:.4f}" if len(group.finished) > 1 else ""]


def _best_rate(point: Point) -> str:
    """Says if the rate is at an end of those tried, as a better one may then lie beyond it."""
    count, rate = len(point.rates), point.rate
    if count == 1:
        return f"{rate:g} (the only one)"
    place = {point.rates[0]: "lowest of ", point.rates[-1]: "highest of "}.get(rate, "of ")
    return f"{rate:g} ({place}{count})"


def _group_costs(group: Group) -> list[str]:
    spreads = (group.spread(key) for key in ("tokens", "flops", "training_seconds"))
    sized = next((run for run in group.runs if run.parameters), group.runs[0])
    return _costs(sized, *(each.mean if each else None for each in spreads))


def _costs(run: Run, tokens: float | None, flops: float | None, seconds: float | None) -> list[str]:
    active = None if run.active_parameters == run.parameters else run.active_parameters
    power = _number(flops or None, ".2e").replace("e+0", "e").replace("e+", "e")
    counts = (_number(count, ",.0f") for count in (run.parameters, active, tokens or None))
    return [*counts, power, _duration(seconds)]


def _expert_loads(run: Run) -> str:
    return f"{loads.smallest:.2f} to {loads.largest:.2f}" if (loads := run.expert_loads) else ""


def _duration(seconds: float | None) -> str:
    if not seconds:
        return ""
    units = (("days", 86_400), ("h", 3600), ("min", 60))
    unit, length = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds / length:.3g} {unit}"


def _number(value: object, style: str) -> str:
    return "" if value is None else format(value, style)


def _given_up(events: list[Record]) -> str:
    """Says how many steps and sequences the run's rollbacks have discarded."""
    rollbacks = [event for event in events if event["event"] == "rollback"]
    counted = [event for event in map(upgrade.event, events) if "samples_given_up" in event]
    try:
        steps = sum(event["step"] - event["to_step"] for event in rollbacks)
        samples = counted[-1]["samples_given_up"] if counted else 0
        return f"{steps:,} steps, {samples:,} sequences" if steps or samples else ""
    except (KeyError, TypeError, ValueError):  # Someone else's line.
        return ""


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


def _table(kind: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A row of one cell is a heading across the table. A column with nothing in it is left out."""
    rows = list(rows)
    whole = [cells for cells in rows if len(cells) == len(header)]
    used = [column for column in range(len(header)) if any(cells[column] != "" for cells in whole)]

    def row(tag: str, cells: Sequence[object]) -> str:
        if len(cells) < len(header):
            return f'<tr><td class="heading" colspan="{len(used)}">{text(cells[0])}</td></tr>'
        return "<tr>" + "".join(f"<{tag}>{text(cells[column])}</{tag}>" for column in used) + "</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="table {kind}"><table><thead>{row("th", header)}</thead>\n{body}</table></div>'
