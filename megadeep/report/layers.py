"""Prepares the layers' statistics for the page's script, on scales that all runs share."""

from collections.abc import Sequence

import numpy as np

from megadeep.report.curves import Json, listed
from megadeep.report.expert_loads import StackLoads
from megadeep.report.groups import Group
from megadeep.report.layer_use import LayerUse
from megadeep.report.logs import SIGNALS, LayerMap
from megadeep.report.summary import Run

Layers = dict[Run, dict[str, LayerMap]]  # by stack

_LEAST_DECADES = 0.1  # of a colour scale, so that rounding errors of a constant do not look like a pattern


def profiles(groups: Sequence[Group], layers: Layers) -> list[Json]:
    """Gives each run's signals by layer at its last monitored step, and each group's mean of them."""
    found = []
    for number, group in enumerate(groups):
        for stack in dict.fromkeys(stack for run in group.runs for stack in layers[run]):
            maps = {run: layers[run][stack] for run in group.runs if stack in layers[run]}
            joined = [each for run, each in maps.items() if run in group.finished]
            has_mean = len(joined) > 1 and len({len(each.signals[SIGNALS[0]]) for each in joined}) == 1
            place = {"group": number, "stack": stack}
            if has_mean:
                found.append(place | {"name": group.name, "role": "mean"} | _profile(joined))
            for run, each in maps.items():
                role = "lost" if run.is_lost else "seed" if has_mean and run in group.finished else "alone"
                name = f"{run.name} ({run.state})" if run.is_lost else run.name
                found.append(place | {"name": name, "role": role} | _profile([each]))
    return found


def heat_map(layers: LayerMap) -> Json:
    rows = {signal: _logarithms(values).round(2) for signal, values in layers.signals.items()}
    return {"steps": layers.steps, "signals": {name: [listed(row) for row in z] for name, z in rows.items()}}


def colour_scales(layers: Layers) -> dict[str, list[float]]:
    """Returns the ends of each signal's colour scale, as logarithms. A lost run does not stretch it."""
    runs = [run for run in layers if layers[run] and not run.is_lost] or layers
    scales = {}
    for signal in SIGNALS:
        cells = [_logarithms(each.signals[signal]).ravel() for run in runs for each in layers[run].values()]
        values = np.concatenate([np.empty(0), *cells])
        low, high = np.nanpercentile(values, [0.5, 99.5]) if np.isfinite(values).any() else (0, 0)
        margin = max(0, _LEAST_DECADES - (high - low)) / 2
        scales[signal] = [float(low - margin), float(high + margin)]
    return scales


def load_map(loads: StackLoads) -> Json:
    return {"layers": loads.layers, "rows": [listed(row) for row in loads.relative.round(2)]}


def layer_use(use: LayerUse) -> Json:
    stacks = use.stacks.items()
    return {
        stack: {"rises": listed(losses - use.loss), "angles": listed(angles)}
        for stack, (losses, angles) in stacks
    }


def _profile(maps: Sequence[LayerMap]) -> Json:
    figures = (np.mean, np.min, np.max) if len(maps) > 1 else (np.mean,)
    last = {signal: np.array([each.signals[signal][:, -1] for each in maps]) for signal in SIGNALS}
    signals = {name: [listed(figure(values, axis=0)) for figure in figures] for name, values in last.items()}
    return {"step": maps[0].steps[-1], "signals": signals}


def _logarithms(values: np.ndarray) -> np.ndarray:
    return np.log10(values, out=np.full_like(values, np.nan), where=(values > 0) & np.isfinite(values))
