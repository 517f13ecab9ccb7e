"""A step's line of metrics.jsonl."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from megadeep.checkpoint.manifest import Progress
from megadeep.model.cuts import head_flops, layer_flops, model_flops
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import MicroBatch
from megadeep.parallel.layout import Layout
from megadeep.runtime.compute import Compute
from megadeep.runtime.device import peak_flops
from megadeep.train.callback import Metrics


class Readings(NamedTuple):
    """What each rank measures of a step for itself. All take rank 0's, so that they decide alike."""

    loss: float = 0.0
    grad_norm: float = 0.0
    step_seconds: float = 0.0
    data_seconds: float = 0.0
    seconds_at_peak: float = 0.0  # that the step's FLOPs would take; 0 if the device's peak is unknown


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
        "tokens_per_second": (after.tokens - before.tokens) / readings.step_seconds,
        "peak_memory": peak_memory,
    }
    return metrics | (
        {"mfu": readings.seconds_at_peak / readings.step_seconds} if readings.seconds_at_peak else {}
    )


def seconds_at_peak(
    spec: ModelSpec, batches: Sequence[MicroBatch], compute: Compute, layout: Layout
) -> float:
    """What a step would take at the devices' peak, judged by one data rank's micro-batches; 0 if unknown."""
    peak = peak_flops(compute.device, compute.dtype)
    return training_flops(spec, batches) / (peak * layout.tensor * layout.pipeline) if peak else 0.0


def training_flops(spec: ModelSpec, batches: Sequence[MicroBatch]) -> float:
    """Of the forward and backward passes over these micro-batches, without their padding."""
    if spec.config.arch != "encoder-decoder":  # Packed text has none.
        return 3.0 * model_flops(spec) * sum(targets.numel() for _, targets in batches)
    flops = 0.0
    for inputs, targets in batches:
        assert inputs.source is not None and spec.vocabulary.pad_id is not None
        sides = inputs.source.ne(spec.vocabulary.pad_id).sum(dim=1), (targets >= 0).sum(dim=1)
        for depth, lengths in zip(spec.config.stacks, sides, strict=True):
            # A token attends over its own sentence, so longer ones weigh more.
            attended = round(int(lengths.square().sum()) / max(tokens := int(lengths.sum()), 1))
            flops += tokens * depth.layers * layer_flops(replace(spec, seq_len=attended), depth)
        flops += tokens * head_flops(spec)
    return 3 * flops
