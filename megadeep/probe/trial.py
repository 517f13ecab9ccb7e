"""One rule at one learning rate: what its first updates do to the model's output."""

import math
import statistics
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megadeep.config.layout import Layout
from megadeep.config.whole import Config
from megadeep.engine.engine import Engine
from megadeep.model.own.trial import try_own_classes
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Inputs
from megadeep.monitor.plateau import PlateauWatch, entropy_of_samples
from megadeep.optim.lr_schedule import learning_rate
from megadeep.runtime.compute import Compute, Warn
from megadeep.train.batches import Batches
from megadeep.train.inputs import spec_for

_DEPTH_PARTS = 5
# Healthy models also lose their spread for a while, as they learn how often tokens occur, but not at once.
_COLLAPSED_BELOW = 0.02
# After 12 steps, models that went on to learn had kept 7e-6 or more, and those that did not 2e-8 or less.
_DROWNED_BELOW = 1e-6
_STARVED_BELOW = 1e-5
_HARMFUL_RISE = 0.5  # nats
_STEPS_TO_LEARN, _LEARNED_BELOW = 150, 0.96  # of the unigram entropy


def run_trial(
    config: Config, vocabulary: VocabularySpec, batches: Batches, compute: Compute, steps: int, warn: Warn
) -> dict[str, Any]:
    spec = ModelSpec(config.model, vocabulary, config.data.seq_len, freeze=config.train.freeze)
    spec = spec_for(batches.data, spec)
    traces, warnings = try_own_classes(spec.config, spec.seq_len, compute.device)
    for warning in warnings:
        warn(warning)
    spec = replace(spec, traces=traces)
    engine = Engine(spec, Layout(), config.parallel, config.train, config.optimizer, compute)
    engine.initialise(config.run.seed)
    size = config.train.global_batch
    ((inputs, targets),) = batches.for_step(0, steps * size)  # No update sees this batch.
    targets = targets.flatten().to(compute.device)
    losses: list[float] = []

    @torch.no_grad()
    def output() -> Tensor:
        stream = engine.stage(Inputs(inputs.tokens, inputs.source).to(compute.device))
        losses.append(float(engine.stage.head.cross_entropy(stream, targets)[targets >= 0].mean()))
        return stream.float()[targets >= 0]

    before, changes, spreads, trained = output(), [], [], []
    for step in range(1, steps + 1):
        lr = learning_rate(config.optimizer, step, config.train.steps or steps)
        result = engine.step(batches.for_step(step, (step - 1) * size), lr, step == steps)
        after = output()
        trained.append(result.loss)
        changes.append(float((after - before).norm() / before.norm()))
        spreads.append(float((after - after.mean(dim=0)).square().sum() / after.square().sum()))
        before = after
    training = {(tensor.stack, tensor.layer) for tensor in spec.tensors() if tensor.trains}
    rows = [row for row in result.layers if (row["stack"], row["layer"]) in training]
    gradients: dict[str, list[float]] = {
        stack: _by_part([row["grad_norm"] for row in rows if row["stack"] == stack])
        for stack in dict.fromkeys(row["stack"] for row in rows)
    }
    return {
        "rule": config.model.residual,
        "layers": config.model.layers,
        "hidden": config.model.hidden,
        "lr": config.optimizer.lr,
        "lr_multipliers": engine.scaling.lr_multipliers,
        "loss": losses,
        "output_change": changes,
        "token_spread": spreads,
        "gradient_by_depth": gradients,
        "trouble": _trouble(losses, spreads, gradients) or _stuck(trained, batches),
    }


def _by_part(norms: list[float]) -> list[float]:
    """The mean over each fifth of a stack, from its input to its output."""
    parts = min(_DEPTH_PARTS, len(norms))
    return [part.mean().item() for part in torch.tensor(norms, dtype=torch.float64).tensor_split(parts)]


def _trouble(losses: list[float], spreads: list[float], gradients: dict[str, list[float]]) -> str | None:
    if not all(map(math.isfinite, losses + spreads)):
        return "values are not finite"
    if spreads[0] < _COLLAPSED_BELOW:
        return "after one update, the output is the same for all tokens"
    if any(parts[0] < _STARVED_BELOW * parts[-1] for parts in gradients.values()):
        return "the gradient does not reach the first layers"
    if spreads[-1] < _DROWNED_BELOW:
        return "it collapses: the output has become the same for all tokens"
    if statistics.fmean(losses[len(losses) // 2 :]) > 1.02 * losses[0]:
        return "the loss rises"
    if losses[-1] > min(losses) + _HARMFUL_RISE:
        return "it collapses: the loss has gone back up"
    return None


def _stuck(losses: list[float], batches: Batches) -> str | None:
    if len(losses) < _STEPS_TO_LEARN:
        return None
    entropy, watch = (
        entropy_of_samples(lambda numbers: batches.data.train.batch(numbers).targets),
        PlateauWatch(),
    )
    if statistics.fmean(losses[-20:]) >= _LEARNED_BELOW * entropy:
        return "it has learned no more than how often tokens occur"
    if any(watch.observe(loss, lambda: entropy) for loss in losses):
        return "for a long while it learns no more than how often tokens occur"
    return None
