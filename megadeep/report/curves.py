"""Plots all runs' curves. Text from a run is escaped, because Plotly interprets markup in labels."""

import html
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from megadeep.report.logs import Curve, RunLogs
from megadeep.text import printable

_TITLES = {
    "loss": "training loss",
    "valid_loss": "validation loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "tokens_per_second": "tokens per second",
}
_SYMBOLS = {
    "spike": "triangle-up",
    "rollback": "triangle-left",
    "skip": "x",
    "plateau": "square",
    "resume": "triangle-right",
    "stop": "octagon",
    "grow": "star",
    "damaged": "bowtie",
    "save": "diamond-open",
}
_MOST_MARKS = 300  # of one kind in one run
_MOST_SETS = 24
_ROW_PIXELS = 300

# These menus switch between the x values for each axis, and the y values for each smoothing, in `meta`.
CONTROLS = """<p id="controls"><label>x-axis <select name="axis">{axes}</select></label>
<label>smoothing <select name="window">{windows}</select></label></p>
<script>document.getElementById("controls").onchange = () => {{
  const [axis, window] = document.querySelectorAll("#controls select");
  const plot = document.getElementById("curves"), layout = {{}};
  for (const name in plot.layout) if (name.startsWith("xaxis")) {{
    layout[name + ".title.text"] = axis.value;
    layout[name + ".autorange"] = true;
  }}
  const x = plot.data.map(trace => trace.meta ? trace.meta.x[axis.value] : trace.x);
  const y = plot.data.map(trace => trace.meta?.y ? trace.meta.y[window.value] : trace.y);
  Plotly.update(plot, {{x, y}}, layout);
}}</script>"""


def curves_figure(runs: dict[str, RunLogs]) -> go.Figure:
    keys = _panels(runs)
    rows = -(-len(keys) // 2)
    titles = [_TITLES.get(key) or f"validation loss: {_label(key.partition('/')[2])}" for key in keys]
    cells: list[list[Any]] = [
        [{}, {} if 2 * row + 1 < len(keys) else None] for row in range(rows)
    ]  # An unused axis breaks Plotly.
    figure = make_subplots(
        rows, 2, specs=cells, shared_xaxes="all", subplot_titles=titles, vertical_spacing=0.33 / rows
    )
    for number, (name, logs) in enumerate(runs.items()):
        colour = qualitative.D3[number % len(qualitative.D3)]
        style = {"name": _label(name), "legendgroup": str(number), "marker_color": colour}
        for panel, key in enumerate(keys):
            if (curve := logs.curves.get(key)) is None:
                continue
            dotted = key.startswith("valid_loss") and len(curve.steps) <= 100
            mode = "lines+markers" if dotted or len(curve.steps) == 1 else "lines"
            smoothed = {"y": _listed(logs.smoothed[key])} if key in logs.smoothed else {}
            traces = [
                _trace(logs, *curve, smoothed, mode=mode, line_width=1.3, showlegend=not panel, **style),
                *(_event_marks(logs, curve, colour) if key == "loss" else ()),
            ]
            for trace in traces:
                figure.add_trace(trace, row=panel // 2 + 1, col=panel % 2 + 1)
            _mark_phases(figure, logs, curve, panel, colour, str(number))
    happened = {event["event"] for logs in runs.values() for event in logs.events}
    for kind in filter(happened.__contains__, _SYMBOLS):
        marker = {"symbol": _SYMBOLS[kind], "color": "grey", "size": 10}
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, **_kind_style(kind))
    figure.update_yaxes(exponentformat="SI").update_xaxes(showticklabels=True, title="step", title_standoff=4)
    for panel, key in enumerate(keys):
        place = {"row": panel // 2 + 1, "col": panel % 2 + 1}
        if key == "grad_norm":
            figure.update_yaxes(type="log", tickformat="~g", dtick="D2", **place)
        elif key == "lr":
            figure.update_yaxes(rangemode="tozero", tickformat="~e", **place)
        elif key == "tokens_per_second":
            figure.update_yaxes(rangemode="tozero", **place)
    height = _ROW_PIXELS * rows
    legend = {"orientation": "h", "yanchor": "bottom", "y": 1 + 40 / height}
    return figure.update_layout(template="plotly_white", height=height + 130, legend=legend, margin_b=50)


def _panels(runs: dict[str, RunLogs]) -> list[str]:
    drawn = dict.fromkeys(
        key for logs in runs.values() for key, curve in logs.curves.items() if len(curve.steps)
    )
    sets = [key for key in drawn if key not in _TITLES][:_MOST_SETS]
    return ["loss", *["valid_loss"] * ("valid_loss" in drawn), *sets, "grad_norm", "lr", "tokens_per_second"]


def _label(text: str) -> str:
    return html.escape(printable(text), quote=False)


def _listed(arrays: dict[Any, np.ndarray]) -> dict[str, list[float]]:
    return {str(key): [float(f"{value:.9g}") for value in values] for key, values in arrays.items()}


def _trace(logs: RunLogs, steps: np.ndarray, values: Any, meta: dict[str, Any], **style: Any) -> go.Scatter:
    return go.Scatter(x=steps, y=values, meta=meta | {"x": _listed(logs.places(steps))}, **style)


def _kind_style(kind: str) -> dict[str, object]:
    return {"name": kind, "legendgroup": kind, "visible": "legendonly" if kind == "save" else True}


def _event_marks(logs: RunLogs, curve: Curve, colour: str) -> Iterator[go.Scatter]:
    steps = defaultdict(list)
    for event in logs.events:
        if event["event"] in _SYMBOLS and len(curve.steps):
            steps[event["event"]].append(event["step"])
    for kind, found in steps.items():
        shown = np.array(found[:: -(-len(found) // _MOST_MARKS)])
        style = {
            "marker": {"symbol": _SYMBOLS[kind], "color": colour, "size": 10, "line_width": 1},
            "hovertext": [f"{kind} at step {step:,}" for step in shown],
            "hoverinfo": "text",
        }
        heights = np.interp(shown, *curve)
        yield _trace(logs, shown, heights, {}, mode="markers", showlegend=False, **style, **_kind_style(kind))


def _mark_phases(figure: go.Figure, logs: RunLogs, curve: Curve, panel: int, colour: str, group: str) -> None:
    """Draws a dotted line where each phase begins, on a hidden axis from 0 to 1 that spans the panel."""
    if not logs.phases or not len(curve.steps):
        return
    own, hidden = "" if not panel else str(panel + 1), str(100 + panel)
    figure.layout[f"yaxis{hidden}"] = {
        "overlaying": f"y{own}",
        "range": [0, 1],
        "visible": False,
        "fixedrange": True,
    }
    style = {
        "xaxis": f"x{own}",
        "yaxis": f"y{hidden}",
        "legendgroup": group,
        "showlegend": False,
        "hoverinfo": "skip",
    }
    line = {"color": colour, "width": 1, "dash": "dot"}
    steps, names = np.array(list(logs.phases)), [_label(f" {number}") for number in logs.phases.values()]
    labels = {"text": names, "textfont_color": colour, "textposition": "bottom right"}
    figure.add_trace(
        _trace(logs, steps.repeat(3), [0, 1, None] * len(steps), {}, mode="lines", line=line, **style)
    )
    figure.add_trace(_trace(logs, steps, [0.99] * len(steps), {}, mode="text", **labels, **style))
