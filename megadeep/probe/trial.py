"""One rule at one rate: what its first updates do to the model's output."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from megadeep.config.whole import Config
from megadeep.engine.engine import Compute, Engine
from megadeep.model.spec import ModelSpec, Vocabulary
from megadeep.model.stage import Inputs
from megadeep.parallel.layout import Layout
from megadeep.train.batches import Batches

_DEPTH_PARTS = 5
_COLLAPSED_BELOW = 0.1
_STARVED_BELOW = 1e-3


def run_trial(
    config: Config, vocabulary: Vocabulary, batches: Batches, compute: Compute, steps: int
) -> dict[str, Any]:
    spec = ModelSpec(config.model, vocabulary, config.data.seq_len)
    engine = Engine(spec, Layout(), config.parallel, config.train, config.optimizer, compute)
    engine.initialise(config.run.seed)
    size = config.train.global_batch
    ((inputs, targets),) = batches.for_step(0, steps * size)  # No update sees this batch.

    @torch.no_grad()
    def output() -> Tensor:
        stream = engine.stage(Inputs(inputs.tokens, inputs.source).to(compute.device))
        return stream.float()[targets.flatten().to(compute.device) >= 0]

    before, losses, changes, spreads = output(), [], [], []
    for step in range(1, steps + 1):
        result = engine.step(batches.for_step(step, (step - 1) * size), config.optimizer.lr, step == steps)
        after = output()
        losses.append(result.loss)
        changes.append(float((after - before).norm() / before.norm()))
        spreads.append(float((after - after.mean(dim=0)).square().sum() / after.square().sum()))
        before = after
    gradients: dict[str, list[float]] = {
        depth.stack: _by_part([row["grad_norm"] for row in result.layers if row["stack"] == depth.stack])
        for depth in config.model.stacks
    }
    return {
        "rule": config.model.residual,
        "lr": config.optimizer.lr,
        "rate_factors": engine.rate_factors,
        "loss": losses,
        "output_change": changes,
        "token_spread": spreads,
        "gradient_by_depth": gradients,
        "trouble": _trouble(losses, spreads, gradients),
    }


def _by_part(norms: list[float]) -> list[float]:
    """The mean over each fifth of a stack, from its input to its output."""
    parts = min(_DEPTH_PARTS, len(norms))
    return [part.mean().item() for part in torch.tensor(norms, dtype=torch.float64).tensor_split(parts)]


def _trouble(losses: list[float], spreads: list[float], gradients: dict[str, list[float]]) -> str | None:
    if not all(map(math.isfinite, losses + spreads)):
        return "values are not finite"
    if spreads[-1] < _COLLAPSED_BELOW:
        return "the output is nearly the same for all tokens"
    if any(parts[0] < _STARVED_BELOW * parts[-1] for parts in gradients.values()):
        return "the gradient does not reach the first layers"
    if statistics.fmean(losses[len(losses) // 2 :]) > losses[0]:
        return "the loss rises"
    return None
