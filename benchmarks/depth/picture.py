"""The README's picture: the validation loss against depth."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.depth.corpora import bigram_loss
from benchmarks.depth.lab import Lab
from benchmarks.depth.recipes import RECIPES
from benchmarks.depth.studies import seed_losses


def draw(lab: Lab, path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, drawn = figure.subplots(), set()
    for recipe in RECIPES:
        losses = {layers: found for layers in recipe.depths if (found := seed_losses(lab, recipe, layers))}
        if len(losses) > 1:
            line = "-" if "muon" in recipe.settings.values() else "--"
            means = list(map(statistics.fmean, losses.values()))
            axes.plot(list(losses), means, line, marker="o", label=recipe.label.replace("`", ""))
            drawn |= losses.keys()
    axes.axhline(bigram_loss(lab.text), color="grey", linestyle=":", label="a bigram table")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(drawn), [f"{layers:,}" for layers in sorted(drawn)])
    axes.set(xlabel="layers", ylabel="validation loss after 1,000 steps")
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.hashsalt": "depth", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
