"""Each study prints one table. A blank is a run that the limits on the command line have left out."""

import statistics
from collections.abc import Iterable

from benchmarks.depth import corpora
from benchmarks.depth.lab import TASK, Lab, Result, Run
from benchmarks.depth.recipes import (
    DEEPNORM,
    DEEPNORM_MUON,
    PRE_LN_MUON,
    RECIPES,
    SKIP,
    TUNED_AT,
    Recipe,
    best,
    sweep,
)
from benchmarks.runs import print_table

DEPTHS = (4, 16, 64, 256, 1024)
SEEDS, MOST_LAYERS_WITH_SEEDS = 3, 64
THREE_TIMES = {"optimizer.lr": 3e-2, "train.stop_after": 200}
BRIEF = {"train.steps": 300, "optimizer.warmup_steps": 30}
GCIDE = {"train.steps": 400, "train.precision": "bf16", "data.valid": 0.01, "data.valid_samples": 128}
GCIDE |= {"optimizer.base_hidden": 32}
GROWN = [(1300, 800, "insert")]  # steps in all, and before growing


def seed_losses(lab: Lab, recipe: Recipe, layers: int) -> list[float]:
    if layers not in recipe.depths or (run := recipe.tuned(lab, layers)) is None:
        return []
    seeds = range(SEEDS if layers <= MOST_LAYERS_WITH_SEEDS else 1)
    return [loss for seed in seeds if (loss := lab.loss(run.but({"run.seed": seed}))) is not None]


def wide(run: Run, hidden: int) -> Run:
    return run.but({"model.hidden": hidden, "model.heads": hidden // 16})


def on_gcide(lab: Lab, recipe: Recipe, layers: int, hidden: int) -> Result | None:
    run = recipe.tuned(lab, layers)
    return run and lab.result(wide(run, hidden).but(GCIDE)._replace(corpus="gcide"))


def depths(lab: Lab) -> None:
    rows = []
    for recipe in RECIPES:
        cells = [_mean(seed_losses(lab, recipe, layers)) for layers in DEPTHS]
        if any(cells) and (run := recipe.tuned(lab, TUNED_AT)):
            rows.append([recipe.label, f"{run.settings['optimizer.lr']:g}", *cells])
    rows.append(["a table of byte pairs", "", *[f"{corpora.bigram_loss(lab.text):.3f}"] * len(DEPTHS)])
    print_table(["validation loss", "lr", *(f"{layers:,} layers" for layers in DEPTHS)], rows)


def margin(lab: Lab) -> None:
    """A collapse at this rate would come early, so these runs stop early. `rates` has whole ones."""
    rows = [
        [recipe.label, *(_loss(lab.result(recipe.run(layers).but(THREE_TIMES))) for layers in recipe.depths)]
        for recipe in (DEEPNORM, SKIP)
    ]
    print_table(["at 3e-2: training loss at step 200", *(f"{n} layers" for n in DEEPNORM.depths)], rows)


def rates(lab: Lab) -> None:
    runs = {f"{DEEPNORM_MUON.label}, {layers} layers": DEEPNORM_MUON.run(layers) for layers in (4, 16, 64)}
    runs |= {f"{DEEPNORM.label}, {layers} layers": DEEPNORM.run(layers) for layers in (4, 16, 64)}
    runs |= {f"{each.label}, 16 layers": each.run(TUNED_AT) for each in RECIPES if not each.lr}
    _print_sweeps(lab, "validation loss", runs)


def widths(lab: Lab) -> None:
    runs = {}
    for recipe in (DEEPNORM_MUON, DEEPNORM):
        narrow = recipe.run(2).but(BRIEF)
        broad = wide(narrow, 256).but({"optimizer.lr": best(sweep(lab, narrow)) or 1e-2})
        runs[f"{recipe.label}, hidden 32"] = narrow
        runs[f"{recipe.label}, hidden 256, `base_hidden=32`"] = broad.but({"optimizer.base_hidden": 32})
    _print_sweeps(lab, "2 layers, 300 steps", runs)


def gcide(lab: Lab) -> None:
    shapes = [(recipe, layers, 128) for layers in (8, 64) for recipe in (DEEPNORM_MUON, PRE_LN_MUON)]
    rows = [
        [f"{recipe.label}, {layers} × {hidden}", *_costs(on_gcide(lab, recipe, layers, hidden))]
        for recipe, layers, hidden in (*shapes, (DEEPNORM_MUON, 16, 256))
    ]
    print_table(["dict-gcide", "validation loss", "parameters", "TFLOP"], rows)


def compute(lab: Lab) -> None:
    """Ways to spend about the compute of 64 layers for 1,000 steps, or less."""
    deep, shallow = DEEPNORM_MUON.run(64), DEEPNORM_MUON.run(16)
    runs = {"64 × 32, 1,000 steps": deep}
    for steps, first, method in GROWN:
        name = f"16 × 32 for {first} steps, `{method}`, 64 × 32 for {steps - first}"
        runs[name] = deep.but({"train.steps": steps})._replace(grown_from=(16, first, method))
    runs["16 × 32, 1,300 steps"] = shallow.but({"train.steps": 1300})
    runs["4 × 128, 1,000 steps"] = wide(DEEPNORM_MUON.run(4), 128).but({"optimizer.base_hidden": 32})
    rows = []
    for name, run in runs.items():
        change = result.logit_change if (result := lab.result(run)) else None
        rows.append([name, *_costs(result), "" if change is None else f"{change:.1e}"])
    print_table([DEEPNORM_MUON.label, "validation loss", "parameters", "TFLOP", "change of logits"], rows)


def by_default(config: str, layers: int, hidden: int, steps: int, seed: int) -> Run:
    """The common task, with the rate, the warm-up and the heads left to be derived."""
    kept = {key: value for key, value in TASK.items() if key.startswith(("data.", "train."))}
    sizes = {"model.layers": layers, "model.hidden": hidden, "data.seq_len": 64, "train.steps": steps}
    return Run(kept | sizes | {"run.seed": seed}, config)


def defaults(lab: Lab) -> None:
    """Whether the derived learning rate, and twice that, train at each size."""

    def worst(config: str, layers: int, hidden: int, factor: int) -> str:
        runs = [by_default(config, layers, hidden, 200, seed) for seed in range(SEEDS)]
        if factor > 1:
            runs = [run.but({"optimizer.lr": factor * _rate(run, lab)}) for run in runs]
        losses = [loss for run in runs if (loss := lab.loss(run)) is not None]
        return f"{max(losses):.2f}" + f" ({len(losses)})" * (len(losses) < SEEDS) if losses else ""

    rows = [
        [
            f"{label}, hidden {hidden}",
            f"{_rate(by_default(config, 4, hidden, 200, 0), lab):g}",
            *(
                " / ".join(worst(config, layers, hidden, factor) for factor in (1, 2))
                for layers in DEPTHS[:3]
            ),
        ]
        for config, label in (("recommended", "`recommended`"), ("defaults", "the keys' own defaults"))
        for hidden in (32, 64, 128)
    ]
    print_table(["worst seed, at lr / at twice that", "lr", *(f"{n} layers" for n in DEPTHS[:3])], rows)


def schedules(lab: Lab) -> None:
    wsd = {"optimizer.schedule": "wsd"}
    tried = {name: {"optimizer.schedule": name} for name in ("linear", "cosine")}
    tried |= {
        f"wsd, decaying over {share:.0%}": wsd | {"optimizer.decay_share": share} for share in (0.6, 0.3)
    }
    rows = []
    for name, settings in tried.items():
        runs = (by_default("recommended", TUNED_AT, 32, 1000, seed).but(settings) for seed in range(SEEDS))
        rows.append([name, _mean([loss for run in runs if (loss := lab.loss(run)) is not None])])
    print_table(["`recommended`, 16 layers", "validation loss"], rows)


def nanogpt(lab: Lab) -> None:
    result = lab.result(Run({"run.seed": 0}, "nanogpt-cpu"))
    print_table(["config", "validation loss", "parameters", "TFLOP"], [["`nanogpt-cpu`", *_costs(result)]])


def _rate(run: Run, lab: Lab) -> float:
    return run.load({"data.train": lab.text, "run.dir": lab.root}).optimizer.lr


def _mean(losses: list[float]) -> str:
    if len(losses) < 2:
        return "".join(f"{loss:.3f}" for loss in losses)
    return f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f} ({len(losses)})"


def _loss(result: Result | None) -> str:
    return f"{result.loss:.3f}" if result else ""


def _costs(result: Result | None) -> Iterable[str]:
    return (_loss(result), f"{result.parameters:,}", f"{result.flops / 1e12:.2f}") if result else [""] * 3


def _print_sweeps(lab: Lab, title: str, runs: dict[str, Run]) -> None:
    sweeps = {name: sweep(lab, run) for name, run in runs.items()}
    lrs = sorted({lr for losses in sweeps.values() for lr in losses})

    def cell(losses: dict[float, float], lr: float) -> str:
        text = f"{losses[lr]:.3f}" if lr in losses else ""
        return f"**{text}**" if lr == best(losses) else text

    rows = [[name, *(cell(losses, lr) for lr in lrs)] for name, losses in sweeps.items() if len(losses) > 1]
    print_table([title, *(f"{lr:g}" for lr in lrs)], rows)


STUDIES = {
    study.__name__: study
    for study in (nanogpt, schedules, defaults, widths, compute, margin, rates, gcide, depths)
}
