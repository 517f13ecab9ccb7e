"""A rank's share of a checkpoint's weights, with no gradients and no optimizer."""

from dataclasses import replace

import torch

from megadeep.checkpoint.reader import Checkpoint
from megadeep.model.cuts import StagePlan
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import Stage
from megadeep.ops.fp8.weights import FORWARD
from megadeep.parallel.shard import Slot, slots_of
from megadeep.parallel.weight_copies import weight_copies

_ELEMENTS_AT_ONCE = 1 << 26


def load_stage(
    checkpoint: Checkpoint,
    plan: StagePlan,
    runtime: Runtime,
    examples: bool = False,
    spec: ModelSpec | None = None,
) -> Stage:
    """Loads this rank's stage. `examples` says that it will run on packed fine-tuning examples.

    `spec` replaces the checkpoint's, and must have the same tensors.
    """
    checkpoint.check_sizes()
    spec = replace(spec or checkpoint.manifest.spec, freeze=())
    stage = Stage(spec.for_examples() if examples else spec, [plan], runtime)
    checkpoint.check_own_layers(shard for slot in slots_of(stage) for shard in slot.shards)
    groups: list[list[Slot]] = [[]]
    filled = 0
    for slot in slots_of(stage):
        for shard in slot.shards:
            checkpoint.record_of(shard)
        if filled > _ELEMENTS_AT_ONCE:
            groups, filled = [*groups, []], 0
        groups[-1].append(slot)
        filled += slot.numel
    for slots in groups:
        flats = [(slot, torch.zeros(slot.numel)) for slot in slots]
        checkpoint.read(
            (shard, "weight", flat[offset : offset + len(shard.span)])
            for slot, flat in flats
            for shard, offset in slot.placed_shards()
        )
        for slot, flat in flats:
            dtype = runtime.dtype if slot.parameter_group.low_precision else None
            slot.bind(flat.to(runtime.backend.device, dtype))
    weight_copies(slots_of(stage), [FORWARD]).refresh()
    return stage.requires_grad_(False).eval()
