"""What is compared, and how each gets its learning rate."""

from typing import NamedTuple

from benchmarks.depth.lab import Lab, Run
from benchmarks.runs import Settings

TUNED_AT = 16  # layers
MUON = {"optimizer.name": "muon", "model.bias": False}
OUTPUT = {"model.beta_placement": "output"}
SWIGLU = {"model.activation": "swiglu", "model.ffn_hidden": 80}  # about GELU's parameters
MODERN = {"model.positions": "rope", "model.norm": "rmsnorm", "model.embed_norm": True}
_MOST_DOUBLINGS = 4


def rule(name: str) -> Settings:
    return {} if name == "deepnorm" else {"model.residual": name}


class Recipe(NamedTuple):
    label: str
    settings: Settings
    depths: tuple[int, ...] = (4, 16, 64)
    lr: float | None = None  # None: its best at `TUNED_AT` layers
    small_branches: bool = False  # they start at 1/sublayers, as in CompleteP

    def run(self, layers: int) -> Run:
        run = Run.of(layers, self.settings)
        if self.small_branches:
            run = run.but({"model.beta": round((2 * layers) ** -0.5, 4)})
        return run.but({"parallel.pipeline": 2}) if layers > 256 else run

    def tuned(self, lab: Lab, layers: int) -> Run | None:
        lr = self.lr or best(sweep(lab, self.run(TUNED_AT)))
        return self.run(layers).but({"optimizer.lr": lr}) if lr else None


DEEPNORM_MUON = Recipe("`deepnorm`, Muon", MUON | OUTPUT, (4, 16, 64, 256, 1024))
PRE_LN_MUON = Recipe("`pre-ln`, Muon", MUON | rule("pre-ln"), (4, 16, 64, 256))
DEEPNORM = Recipe("`deepnorm`, AdamW", {}, (4, 16, 64, 256), lr=1e-2)
SKIP = Recipe("`deepnorm-skip`, AdamW", rule("deepnorm-skip"), (4, 16, 64, 256), lr=1e-2)
RECIPES = [
    DEEPNORM_MUON,
    Recipe("`deepnorm`, Muon, SwiGLU", MUON | OUTPUT | SWIGLU),
    PRE_LN_MUON,
    Recipe("`pre-ln`, Muon, CompleteP's β", MUON | OUTPUT | rule("pre-ln"), small_branches=True),
    DEEPNORM,
    SKIP,
    Recipe("`pre-ln`, AdamW", rule("pre-ln")),
    Recipe("`recommended`, with a tied head", MUON | OUTPUT | SWIGLU | MODERN),
    *(Recipe(f"`{name}`, Muon", MUON | rule(name), (16,)) for name in ("deepnorm-skip", "keel", "post-ln")),
    *(Recipe(f"`{name}`, AdamW", rule(name), (16,)) for name in ("keel", "post-ln")),
]


def sweep(lab: Lab, run: Run) -> dict[float, float]:
    """Losses by learning rate: the run's own, half and twice that, and on until the best is at no edge."""
    losses: dict[float, float] = {}
    middle = run.settings["optimizer.lr"]
    for _ in range(_MOST_DOUBLINGS):
        for lr in (middle, middle * 2, middle / 2):
            if (loss := lab.loss(run.but({"optimizer.lr": lr}))) is not None:
                losses[lr] = loss
        middle = best(losses) or middle
    return dict(sorted(losses.items()))


def best(losses: dict[float, float]) -> float | None:
    return min(losses, key=losses.__getitem__, default=None)
