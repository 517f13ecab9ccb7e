"""What trains at depth: byte decoders of hidden 32, at a constant learning rate with no warm-up.

    python -m benchmarks.depth tinyshakespeare.txt runs/depth [--picture docs/depth.svg] [STUDY ...]

The text is Andrej Karpathy's tinyshakespeare. Finished runs are kept, so the same command goes on.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.runs import Settings, events, logged, print_table, train
from megadeep.rules import RULES
from megadeep.runtime.launch import usable_cores

COMMON = {
    "data.valid_samples": 128,
    "model.hidden": 32,
    "model.heads": 2,
    "train.global_batch": 8,
    "train.eval_every": 0,
    "optimizer.min_lr": 0,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "monitor.layers_every": 10,
    "monitor.on_spike": "ignore",  # so that every run sees the same batches
}
PAIRS = {"model.arch": "encoder-decoder", "data.train": "builtin:python-docs-pairs", "data.seq_len": 32}
DEPTHS, RATES = (10, 100, 1000), (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
DEEPNORMS = ("deepnorm", "deepnorm-skip")
RECIPES = [*((rule, "auto") for rule in RULES), *((rule, "none") for rule in DEEPNORMS)]
LEARNED_BELOW = 3.1  # The text's unigram entropy is 3.31.


class Run(NamedTuple):
    rule: str
    scaling: str
    layers: int
    steps: int = 200
    lr: float = 1e-3
    seed: int = 0
    precision: str = "fp32"
    pairs: bool = False

    @property
    def settings(self) -> Settings:
        split = self == Run(self.rule, "auto", DEPTHS[-1])  # The layout changes only rounding, and the cost.
        return (PAIRS | {"model.encoder_layers": self.layers} if self.pairs else {}) | {
            "model.residual": self.rule,
            "model.layers": self.layers,
            "optimizer.depth_scaling": self.scaling,
            "optimizer.lr": self.lr,
            "run.seed": self.seed,
            "train.steps": self.steps,
            "train.precision": self.precision,
            "train.micro_batch": 4 if split else 8,
            "parallel.pipeline": 2 if split else 1,
        }


@dataclass(frozen=True)
class Lab:
    text: Path
    root: Path
    pool: ThreadPoolExecutor

    def folder(self, run: Run) -> Path:
        return self.root / "_".join(map(str, run))

    def loss(self, run: Run) -> float:
        if not events(self.folder(run), "end"):
            train(self.folder(run), COMMON | {"data.train": self.text} | run.settings, threads=1)
        return logged(self.folder(run))[-1]["valid_loss"] or float("inf")

    def table(self, header: list[str], rows: dict[str, list[Run]]) -> None:
        runs = list(dict.fromkeys(run for row in rows.values() for run in row))
        losses = dict(zip(runs, self.pool.map(self.loss, runs), strict=True))
        print_table(header, [[name, *(f"{losses[run]:.2f}" for run in row)] for name, row in rows.items()])


def label(rule: str, scaling: str) -> str:
    return rule if scaling == "auto" else f"{rule}, depth_scaling=none"


def headline(lab: Lab) -> None:
    rows = {label(*recipe): [Run(*recipe, layers) for layers in DEPTHS] for recipe in RECIPES}
    lab.table(["validation loss", *(f"{layers:,} layers" for layers in DEPTHS)], rows)


def seeds(lab: Lab) -> None:
    rows = {"deepnorm": [Run("deepnorm", "auto", 1000, seed=seed) for seed in range(3)]}
    lab.table(["1,000 layers", "seed 0", "seed 1", "seed 2"], rows)


def cost(lab: Lab) -> None:
    """At 12 layers all multipliers are 1."""
    rows = {rule: [Run(rule, scaling, 100, steps=600) for scaling in ("auto", "none")] for rule in DEEPNORMS}
    lab.table(["100 layers, 600 steps", "with the multipliers", "depth_scaling=none"], rows)


def rates(lab: Lab) -> None:
    def climb(recipe: tuple[str, str]) -> list[str]:
        """Up from the first learning rate until one fails, or down until one learns."""
        losses = {RATES[0]: lab.loss(Run(*recipe, 200))}
        rising = losses[RATES[0]] < LEARNED_BELOW
        for lr in RATES[1:] if rising else (3e-4, 1e-4):
            losses[lr] = lab.loss(Run(*recipe, 200, lr=lr))
            if (losses[lr] < LEARNED_BELOW) != rising:
                break
        stable = max((lr for lr, loss in losses.items() if loss < LEARNED_BELOW), default=None)
        tried = ", ".join(f"{loss:.2f} at {lr:g}" for lr, loss in sorted(losses.items()))
        return [label(*recipe), f"{stable:g}" if stable else "none", tried]

    print_table(
        ["200 layers", "highest stable learning rate", "validation losses"],
        list(lab.pool.map(climb, RECIPES[: len(RULES)])),
    )


def others(lab: Lab) -> None:
    runs = {
        "1,000 layers, fp32": Run("deepnorm", "auto", 1000),
        "1,000 layers, bf16": Run("deepnorm", "auto", 1000, precision="bf16"),
        "500+500 encoder-decoder, 100 steps": Run("deepnorm", "auto", 500, steps=100, pairs=True),
    }
    rows = []
    for (name, run), validation in zip(runs.items(), lab.pool.map(lab.loss, runs.values()), strict=True):
        losses = [line["loss"] for line in logged(lab.folder(run))]
        means = statistics.mean(losses[:10]), statistics.mean(losses[-10:])
        rows.append([name, *(f"{loss:.2f}" for loss in (*means, validation))])
    print_table(["deepnorm", "first 10 steps", "last 10", "validation"], rows)


def draw(lab: Lab, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, layers in zip(figure.subplots(1, len(DEPTHS), sharey=True), DEPTHS, strict=True):
        for rule, scaling in RECIPES:
            losses = [line["loss"] for line in logged(lab.folder(Run(rule, scaling, layers)))]
            ends = range(10, len(losses) + 1, 10)
            means = [statistics.mean(losses[end - 10 : end]) for end in ends]
            style = {"color": f"C{list(RULES).index(rule)}", "linestyle": "-" if scaling == "auto" else "--"}
            axes.plot(ends, means, label=label(rule, scaling), **style)
        axes.axhline(3.31, color="grey", linestyle=":", label="unigram entropy")
        axes.set(title=f"{layers:,} layers", xlabel="step", ylim=(2.6, 4.4))
    figure.axes[0].set_ylabel("loss, mean of 10 steps")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    with rc_context({"svg.hashsalt": "depth"}):
        figure.savefig(path, metadata={"Date": None})


STUDIES = {study.__name__: study for study in (headline, seeds, cost, rates, others)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--picture", type=Path, help="of the headline study")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at once")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        lab = Lab(args.text.resolve(), args.folder, pool)
        for name in args.studies or STUDIES:
            STUDIES[name](lab)
    if args.picture:
        draw(lab, args.picture)


if __name__ == "__main__":
    main()
