"""Comparing two checkpoints' logits, with only a few layers in memory at a time."""

import gc
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.inference.loading import load_stage
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Inputs

_TOKENS = 32
_PARAMETERS_AT_ONCE = 1 << 25


class LogitChange(NamedTuple):
    largest_change: float
    largest_logit: float


def logit_change(old: Checkpoint, new: Checkpoint) -> LogitChange:
    """Compares two checkpoints' logits on one sequence of random tokens, in fp32."""
    spec = old.manifest.spec
    shape = len(spec.config.stacks), 1, min(_TOKENS, spec.seq_len)
    inputs = Inputs(*torch.randint(spec.vocabulary.size, shape, generator=torch.Generator().manual_seed(0)))
    was, now = _logits(old, inputs), _logits(new, inputs)
    return LogitChange(float((now - was).abs().max()), float(was.abs().max()))


@torch.no_grad()
def _logits(checkpoint: Checkpoint, inputs: Inputs) -> Tensor:
    spec = checkpoint.manifest.spec
    if window := spec.config.window:  # Only a window within these few tokens shows which layers have one.
        shorter = min(window, max(1, inputs.tokens.shape[1] // 4))
        spec = replace(spec, config=spec.config.model_copy(update={"window": shorter}))
    layers = sum(depth.layers for depth in spec.config.stacks)
    *earlier, last = plan_stages(spec, min(layers, 1 + checkpoint.manifest.parameters // _PARAMETERS_AT_ONCE))
    stream = None
    for plan in earlier:
        stream = load_stage(checkpoint, plan, Runtime(), spec=spec)(inputs, stream)
        gc.collect()  # A stage refers to itself through its slots.
    stage = load_stage(checkpoint, last, Runtime(), spec=spec)
    return stage.head.logits(stage(inputs, stream))
