"""Small runs in FP8."""

import torch

FP8 = {"train.precision": "fp8", "model.hidden": 64, "model.layers": 4, "monitor.layers_every": 0}
BRIEF = FP8 | {"train.steps": 3, "train.micro_batch": 3, "data.valid_samples": 6}


def gradient_gap(run, other):
    """Between the first steps' whole gradients, over the norm."""
    found, want = (torch.cat([each.gradients[n].flatten() for n in other.gradients]) for each in (run, other))
    return ((found - want).norm() / want.norm()).item()


def loss_gap(run, other):
    return max(abs(a - b) for a, b in zip(run.column("loss"), other.column("loss"), strict=True))
