"""Prepares the runs' curves for the page's script: averaged over seeds, smoothed, and thinned."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from megadeep.report.groups import Group
from megadeep.report.logs import Curve
from megadeep.report.summary import BUILT_IN, COUNTERS, Run

WINDOWS = (1, 10, 100, 1000)  # of smoothing, in steps
_MOST_BINS, _LEAST_BINS, _BINS_OF_ALL = 2000, 60, 6000  # of a curve; each keeps two points
_MOST_MARKS = 300  # of one kind in one run
_MARKED = ("spike", "rollback", "skip", "plateau", "resume", "stop", "grow", "damaged")

Json = dict[str, Any]


def panel_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the keys to plot: the losses, then the user's own metrics and the benchmarks, then the rest.

    A key that each run has logged only once makes no curve. The tables show it.
    """
    curves = [(key, curve) for run in runs for key, curve in run.logs.curves.items() if key not in COUNTERS]
    keys = dict.fromkeys(key for key, curve in curves if len(curve.steps) > 1 or key in BUILT_IN)
    own = sorted(
        (key for key in keys if key not in BUILT_IN), key=lambda key: not key.startswith("valid_loss/")
    )
    return [key for key in (*BUILT_IN[:2], *own, *BUILT_IN[2:]) if key in keys]


def group_lines(groups: Sequence[Group], keys: Sequence[str]) -> list[Json]:
    """Describes each line that the page can draw: every run, and the mean of each group's seeds."""
    count = sum(len(group.runs) for group in groups)
    bins, lines = min(_MOST_BINS, max(_LEAST_BINS, _BINS_OF_ALL // count)), []
    for number, group in enumerate(groups):
        trained = [run for run in group.runs if len(run.logs.steps)]
        # A run that is still on its way would bend the mean where it ends.
        joined = [run for run in trained if run in group.finished or not (group.finished or run.is_lost)]
        if len(joined) > 1:
            lines.append({"group": number, "name": group.name, "role": "mean", **_line(joined, keys, bins)})
        for run in trained:
            role = "lost" if run.is_lost else "seed" if run in joined and len(joined) > 1 else "alone"
            name = f"{run.name} ({run.state})" if run.is_lost else run.name
            lines.append(
                {"group": number, "name": name, "role": role, **_line([run], keys, bins), **_marks(run)}
            )
    return lines


def thinned(values: np.ndarray, bins: int = _MOST_BINS) -> np.ndarray:
    """Picks the places of a curve's ends and of each bin's lowest and highest point, so no spike is lost."""
    if len(values) <= 2 * bins:
        return np.arange(len(values))
    width = -(-len(values) // bins)
    rows = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = width * np.arange(len(rows))
    return np.unique([0, len(values) - 1, *(starts + rows.argmin(axis=1)), *(starts + rows.argmax(axis=1))])


def listed(values: Any, digits: int = 7) -> list[float | None]:
    """Rounds numbers so that the page stays small. One that is not finite becomes None."""
    return [
        float(f"{each:.{digits}g}") if math.isfinite(each) else None for each in np.asarray(values).tolist()
    ]


def _line(runs: Sequence[Run], keys: Sequence[str], bins: int) -> Json:
    """The mean of these runs' curves, and where its steps lie on the other axes."""
    curves = {key: [run.logs.curves[key] for run in runs if key in run.logs.curves] for key in keys}
    longest = max((run.cost.steps for run in runs), key=len)
    turns = [event["step"] for run in runs for event in run.logs.events_of("start")]
    steps = np.union1d(longest[:: -(-len(longest) // bins)], np.intersect1d([*turns, longest[-1]], longest))
    # Only the steps themselves are summed, so that the time keeps rising where a shorter run ends.
    totals = np.array([run.cost.at(steps) for run in runs])
    reached = np.array([steps[1:] <= run.logs.last_step for run in runs])[:, None]
    rises = (np.diff(totals) * reached).sum(axis=0) / np.maximum(reached.sum(axis=0), 1)
    places = np.concatenate([totals[..., :1].mean(axis=0), rises], axis=1).cumsum(axis=1)
    names = ("step", "tokens", "flops", "seconds")
    return {
        "axes": {name: listed(row, 9) for name, row in zip(names, (steps, *places), strict=True)},
        "curves": {key: _curve(each, key, bins, len(longest)) for key, each in curves.items() if each},
    }


def _curve(curves: Sequence[Curve], key: str, bins: int, run_steps: int) -> Json:
    """For each window of smoothing, gives the mean and, of several curves, the lowest and highest."""
    steps = (
        curves[0].steps if len(curves) == 1 else np.unique(np.concatenate([each.steps for each in curves]))
    )
    table = np.full((len(curves), len(steps)), np.nan)
    for row, curve in zip(table, curves, strict=True):
        row[steps.searchsorted(curve.steps)] = curve.values
    is_noisy = key not in ("lr", "peak_memory") and 2 * len(steps) > run_steps
    kept = thinned(np.nanmean(table, axis=0), bins)
    by_window = {}
    for window in WINDOWS if is_noisy else WINDOWS[:1]:
        if window < 10 * len(steps):  # A longer one gives the same as the one before it.
            values = np.array([_smoothed(curve, steps[kept], window) for curve in curves])
            values[np.isnan(table[:, kept])] = np.nan
            figures = (np.nanmean, np.nanmin, np.nanmax) if len(curves) > 1 else (np.nanmean,)
            by_window[window] = [listed(figure(values, axis=0)) for figure in figures]
    return {"steps": steps[kept].astype(int).tolist(), "values": by_window}


def _smoothed(whole: Curve, steps: np.ndarray, window: int) -> np.ndarray:
    """Returns the moving average at `steps`. It needs the whole curve, not a thinned one."""
    stops = np.maximum(whole.steps.searchsorted(steps, side="right"), 1)
    if window == 1:
        return whole.values[stops - 1]
    sums, counts = np.append(0, whole.values.cumsum()), np.minimum(stops, window)
    return (sums[stops] - sums[stops - counts]) / counts


def _marks(run: Run) -> Json:
    steps = defaultdict(list)
    for event in run.logs.events_of(*_MARKED):
        steps[event["event"]].append(event["step"])
    return {
        "events": {kind: found[:: -(-len(found) // _MOST_MARKS)] for kind, found in steps.items()},
        "phases": list(
            {each["step"]: str(each.get("phase", "")) for each in run.logs.events_of("phase")}.items()
        ),
    }
