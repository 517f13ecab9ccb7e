"""Draws the README's figure from the runs of two studies.

python benchmarks/depth/figure.py runs/depth/equal-size runs/depth/hops docs/depth.svg
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

HOPS = range(1, 9)
Runs = list[dict[str, Any]]


def best_seeds(folder: Path) -> dict[str, Runs]:
    """Each model's runs at the best of the learning rates that have the most seeds. The best come first."""
    command = [sys.executable, "-m", "megadeep", "report", folder, "--json"]
    by_rate: dict[str, dict[float, Runs]] = defaultdict(lambda: defaultdict(list))
    for run in json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout):
        if run["state"] == "finished":
            by_rate[label(run["settings"])][run["settings"]["optimizer.lr"]].append(run)
    best = {
        name: min(rates.values(), key=lambda runs: (-len(runs), mean_loss(runs)))
        for name, rates in by_rate.items()
    }
    return dict(sorted(best.items(), key=lambda item: mean_loss(item[1])))


def label(settings: dict[str, Any]) -> str:
    layers, hidden, streams, rule = (
        settings[f"model.{key}"] for key in ("layers", "hidden", "streams", "residual")
    )
    return (
        f"{layers} × {hidden}" + f", {streams} streams" * (streams > 1) + f", {rule}" * (rule != "deepnorm")
    )


def mean_loss(runs: Runs) -> float:
    return fmean(run["valid_loss"] for run in runs)


def draw(text: dict[str, Runs], hops: dict[str, Runs]) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for row, runs in enumerate(text.values()):
        colour = "C0" if runs[0]["settings"]["model.layers"] > 4 else "C1"
        left.plot([run["valid_loss"] for run in runs], [row] * len(runs), "o", color=colour, alpha=0.5)
        left.plot(mean_loss(runs), row, "|", color=colour, markersize=18, markeredgewidth=2)
    left.set_yticks(range(len(text)), text)
    left.set(title="Text: each seed, and their mean", xlabel="validation loss", ylim=(len(text) - 0.5, -0.5))
    for name, runs in hops.items():
        wrong = [[100 * run["metrics"][f"wrong/hops-{k}"] for run in runs] for k in HOPS]
        deep, rule = runs[0]["settings"]["model.layers"] > 4, runs[0]["settings"]["model.residual"]
        style = {"color": "C0" if deep else "C1", "linestyle": "-" if rule == "deepnorm" else "--"}
        right.plot(HOPS, list(map(fmean, wrong)), marker="o", label=name, **style)
        right.fill_between(
            HOPS, list(map(min, wrong)), list(map(max, wrong)), color=style["color"], alpha=0.15
        )
    right.set(title="Hops: the mean and range of the seeds", xlabel="hops", ylabel="% wrong")
    right.legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument in ("text", "hops", "out"):
        parser.add_argument(argument, type=Path)
    args = parser.parse_args()
    with rc_context({"svg.hashsalt": "depth", "svg.fonttype": "none"}):
        draw(best_seeds(args.text), best_seeds(args.hops)).savefig(args.out, metadata={"Date": None})
