"""`megadeep average`: from checkpoints of one model to a run folder with the mean of their weights."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from megadeep.checkpoint.manifest import Manifest, RunRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.config.model import WINDOW_KEYS
from megadeep.convert.run_folder import (
    continuing,
    in_parts,
    moved_settings,
    new_run,
    require_trust_in_settings,
)
from megadeep.errors import UserError
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard
from megadeep.train.changes import fixed_settings
from megadeep.version import __version__


def average(checkpoints: Sequence[Checkpoint], out: Path, trust_code: bool = False) -> Checkpoint:
    """Writes a run folder with the mean of the checkpoints' weights.

    Everything else comes from the checkpoint of the latest step, which is returned.
    """
    latest = max(reversed(checkpoints), key=lambda each: each.manifest.step)
    saved = latest.manifest
    require_trust_in_settings(latest, trust_code)
    for checkpoint in checkpoints:
        _refuse_unlike(checkpoint, latest)
        checkpoint.check_sizes()
    fields = saved.model_dump(include=set(RunRecord.model_fields))
    record = RunRecord.model_validate(
        fields | {"megadeep": __version__, "config": moved_settings(saved, out)}
    )
    parts = [
        part for name, tensor in saved.tensors.items() for part in in_parts(Shard.of(tensor.described(name)))
    ]
    state_of = partial(_averaged, checkpoints, latest)
    with new_run(out, continuing(saved, record), latest.tokenizer_definition(), parts, state_of) as (run, _):
        run.event("average", saved.step, checkpoints=[str(each.folder.absolute()) for each in checkpoints])
    return latest


def _averaged(
    checkpoints: Sequence[Checkpoint], latest: Checkpoint, shards: list[Shard]
) -> list[OptimizerShard]:
    states = {
        shard: {kind: torch.empty(len(shard.span)) for kind in latest.record_of(shard).kinds}
        for shard in shards
    }
    sums = {shard: torch.zeros(len(shard.span), dtype=torch.float64) for shard in shards}
    for checkpoint in checkpoints:
        checkpoint.read((shard, "weight", state["weight"]) for shard, state in states.items())
        for shard, state in states.items():
            sums[shard] += state["weight"]
    latest.read(
        (shard, kind, state[kind]) for shard, state in states.items() for kind in state if kind != "weight"
    )
    for shard, state in states.items():
        state["weight"].copy_(sums[shard].div_(len(checkpoints)))
    return [
        OptimizerShard([(s, 0)], True, state, latest.record_of(s).optimizer) for s, state in states.items()
    ]


def _refuse_unlike(checkpoint: Checkpoint, latest: Checkpoint) -> None:
    ours, theirs = _described(latest.manifest), _described(checkpoint.manifest)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise UserError(
                f"these are not checkpoints of one model: {key} is {theirs.get(key)} in {checkpoint.folder}, "
                f"but {ours.get(key)} in {latest.folder}"
            )


def _described(saved: Manifest) -> dict[str, object]:
    """Returns the settings and shapes that checkpoints must share for their weights to be averaged."""
    of_attention = saved.spec.config.model_dump(include={"rope_base", "rope_scaling", *WINDOW_KEYS})
    return {
        "the tokenizer's fingerprint": saved.tokenizer["fingerprint"],
        **fixed_settings(saved),
        **{f"model.{key}": value for key, value in of_attention.items()},
        **{f"the shape of {name}": list(tensor.shape) for name, tensor in saved.tensors.items()},
    }
