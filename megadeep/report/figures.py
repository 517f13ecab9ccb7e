"""Plots the layers' statistics. Text from a run is escaped, because Plotly interprets markup in labels."""

import html

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

from megadeep.report.layer_use import LayerUse
from megadeep.report.logs import SIGNALS, LayerMap
from megadeep.text import printable


def layers_figure(layers: LayerMap) -> go.Figure:
    titles = [f"log₁₀ {signal}" for signal in SIGNALS]
    figure = make_subplots(2, 2, subplot_titles=titles, horizontal_spacing=0.14, vertical_spacing=0.15)
    for panel, signal in enumerate(SIGNALS):
        (row, column), values = divmod(panel, 2), layers.signals[signal]
        logarithms = np.log10(values, out=np.full_like(values, np.nan), where=values > 0)
        figure.add_heatmap(
            x=layers.steps,
            z=logarithms.round(3).astype(np.float32),
            colorscale="Viridis",
            colorbar={"x": (0.435, 1.005)[column], "y": (0.79, 0.21)[row], "len": 0.45, "thickness": 12},
            hovertemplate="step %{x}, layer %{y}: %{z:.3f}<extra></extra>",
            row=row + 1,
            col=column + 1,
        )
    figure.update_xaxes(title="step", row=2).update_yaxes(title="layer", col=1)
    return figure.update_layout(template="plotly_white", height=640, margin_t=40)


def layer_use_figure(use: LayerUse) -> go.Figure:
    titles = [
        "rise in loss with the layer skipped",
        "angle between its normal and skipped outputs, in degrees",
    ]
    figure = make_subplots(1, 2, shared_xaxes="all", subplot_titles=titles)
    for number, (stack, (losses, angles)) in enumerate(use.stacks.items()):
        label, size = html.escape(printable(stack), quote=False), 7 if len(losses) <= 200 else 4
        style = {"name": label, "legendgroup": label, "mode": "markers"}
        marker = {"color": qualitative.D3[number % len(qualitative.D3)], "size": size}
        rises = losses - use.loss
        # The first and last layers dwarf the others, so the scale is logarithmic. A ring marks a negative.
        symbols = marker | {"symbol": np.where(rises < 0, "circle-open", "circle").tolist()}
        hover = {"customdata": rises, "hovertemplate": "layer %{x}: %{customdata:+.3g}"}
        figure.add_scatter(y=np.abs(rises), marker=symbols, showlegend=False, row=1, col=1, **hover, **style)
        figure.add_scatter(y=angles, marker=marker, showlegend=True, row=1, col=2, **style)
    figure.update_xaxes(title="layer").update_yaxes(type="log", exponentformat="e")
    figure.update_yaxes(dtick=1, col=1).update_yaxes(dtick="D2", tickformat="~g", col=2)
    return figure.update_layout(template="plotly_white", height=400, margin_t=40)
