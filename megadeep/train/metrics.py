"""A step's line of metrics.jsonl: what goes into it, and its way to the disk and the screen."""

import math
from typing import NamedTuple

from megadeep.checkpoint.manifest import Progress
from megadeep.config.whole import Config
from megadeep.data.sampling.samples import ValidationSamples
from megadeep.engine.evaluation import Observer
from megadeep.engine.hop_errors import HopErrors, describe_errors
from megadeep.engine.results import StepResult
from megadeep.optim.lr_schedule import learning_rate, learning_rate_by_tokens
from megadeep.runtime.compute import Compute
from megadeep.runtime.console import Console
from megadeep.runtime.device import peak_flops
from megadeep.runtime.session import Session
from megadeep.train.batches import OnFailure
from megadeep.train.callback import Metrics
from megadeep.train.phase import Phase
from megadeep.train.run_folder import RunFolder

_PACE_SMOOTHING = 0.1


class Readings(NamedTuple):
    """What each rank measures of a step for itself. All take rank 0's, so that they decide alike."""

    loss: float = 0.0
    grad_norm: float = 0.0
    step_seconds: float = 0.0
    data_seconds: float = 0.0
    seconds_at_peak: float = 0.0  # that the step's FLOPs would take; 0 if the device's peak is unknown


class StepLog:
    """Rank 0's log of each step. A thread writes it, so no rank waits for the disk."""

    def __init__(self, folder: RunFolder, console: Console, last_step: int) -> None:
        self._folder, self._console, self._last_step = folder, console, last_step
        self._pace: float | None = None  # seconds a step

    def add(self, metrics: Metrics, line: Metrics, result: StepResult) -> None:
        """`line` is the `metrics` as the user's callbacks have left them."""
        self._folder.backlog.add(self._write, metrics, dict(line), result)

    def _write(self, metrics: Metrics, line: Metrics, result: StepResult) -> None:
        folder, console, step, seconds = self._folder, self._console, metrics["step"], metrics["step_seconds"]
        if folder.gone:  # A failed write must not come before the rescue.
            return
        folder.layers.append(*({"step": step} | layer for layer in result.layers))
        folder.metrics.append(line)
        pace = self._pace = seconds + (1 - _PACE_SMOOTHING) * ((self._pace or seconds) - seconds)
        left, speed = (self._last_step - step) * pace, metrics["tokens_per_second"] * seconds / pace
        console.progress(step, self._last_step, result.loss, speed, left)
        if "valid_loss" in metrics:
            named = (key.partition("/")[2] for key in metrics if key.startswith("valid_loss/"))
            parts = ", ".join(f"{name} {metrics[f'valid_loss/{name}']:.4f}" for name in named)
            console.say(f"step {step}: validation loss {metrics['valid_loss']:.4f}{parts and f' ({parts})'}")
        if errors := describe_errors(metrics):
            console.say(f"step {step}: share wrong: {errors}")
        for key in (key for key in metrics if key.startswith("benchmark/")):
            console.say(f"step {step}: benchmark {key.partition('/')[2]}: {metrics[key]:.1%} right")
        if result.fault is not None:
            console.warn(f"step {step} changed no weight: {result.fault}")
            folder.event("skip", step, **result.fault._asdict())


def next_step(config: Config, before: Progress, first_sample: int) -> tuple[Progress, float]:
    """The progress after the next step, as far as it is known before, and that step's learning rate."""
    step, read = before.step + 1, before.tokens_read + config.tokens_per_step
    in_warmup = read if step <= max(config.optimizer.warmup_steps, 1) else before.tokens_in_warmup
    if config.train.tokens is None:
        lr = learning_rate(config.optimizer, step, config.train.steps or 0)
    else:
        lr = learning_rate_by_tokens(config.optimizer, step, read, in_warmup, config.train.tokens)
    counts = {
        "step": step,
        "samples": first_sample + config.train.global_batch,
        "tokens_read": read,
        "tokens_in_warmup": in_warmup,
        "samples_given_up": before.samples_given_up + first_sample - before.samples,
    }
    return before.model_copy(update=counts), lr


def validation_losses(phase: Phase, session: Session, failed: OnFailure) -> Metrics:
    """`valid_loss`, `valid_loss/NAME` for each named part, and any `wrong/hops-K`. It is collective."""

    def summed(samples: ValidationSamples, observe: Observer | None = None) -> tuple[float, int]:
        session.progressed()
        return phase.engine.summed_loss(*phase.batches.validation(samples, failed), observe)

    valid, parts = phase.data.valid, phase.data.valid_by_name
    errors = HopErrors(phase.engine.stage) if valid.are_hops else None  # That task has no named parts.
    sums = {f"valid_loss/{name}": summed(part) for name, part in parts.items()}
    if valid.is_capped or sum(map(len, parts.values())) != len(valid):
        whole = summed(valid, errors.add if errors else None)
    else:  # The parts have read the same sequences.
        whole = sum(loss for loss, _ in sums.values()), sum(tokens for _, tokens in sums.values())
    losses = {
        key: loss / count if count else math.nan
        for key, (loss, count) in ({"valid_loss": whole} | sums).items()
    }
    return losses | (errors.shares(session.world) if errors else {})


def step_metrics(
    before: Progress, after: Progress, first_sample: int, lr: float, readings: Readings, peak_memory: int
) -> Metrics:
    metrics = {
        "step": after.step,
        "loss": readings.loss,
        "grad_norm": readings.grad_norm,
        "lr": lr,
        "tokens": after.tokens,
        "tokens_read": after.tokens_read,
        "first_sample": first_sample,
        "step_seconds": readings.step_seconds,
        "data_seconds": readings.data_seconds,
        "tokens_per_second": (after.tokens_read - before.tokens_read) / readings.step_seconds,
        "peak_memory": peak_memory,
    }
    return metrics | (
        {"mfu": readings.seconds_at_peak / readings.step_seconds} if readings.seconds_at_peak else {}
    )


def seconds_at_peak(flops: float, compute: Compute, ranks: int) -> float:
    """What a step would take at the devices' peak; 0 if that is unknown."""
    peak = peak_flops(compute.device, compute.dtype)
    return flops / (peak * ranks) if peak else 0.0
