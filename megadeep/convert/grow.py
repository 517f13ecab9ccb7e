"""`megadeep grow`: from a checkpoint to the run folder of a deeper model, at the same step."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megadeep.checkpoint.manifest import Manifest, RunRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.config.loading import resolve_config
from megadeep.config.model import ModelConfig
from megadeep.config.whole import Config
from megadeep.convert.check import LogitChange, logit_change
from megadeep.convert.origins import Method, Origins
from megadeep.convert.run_folder import (
    continuing,
    moved_settings,
    new_run,
    require_trust_in_settings,
    whole_tensors,
)
from megadeep.convert.tensors import grown_state
from megadeep.errors import UserError
from megadeep.model.own.classes import OwnClass
from megadeep.model.own.rule_trial import try_rule
from megadeep.optim.scaling import Scaling
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard
from megadeep.version import __version__


class Growth(NamedTuple):
    """The options of one `megadeep grow` command."""

    layers: int
    encoder_layers: int | None = None  # None: as before
    method: Method = "insert"


class Grown(NamedTuple):
    source: Checkpoint
    manifest: Manifest
    change: LogitChange | None  # under `insert`


def grow(checkpoint: Checkpoint, out: Path, growth: Growth, trust_code: bool = False) -> Grown:
    """Writes the new run folder `out`, which appears only when it is whole."""
    saved = checkpoint.manifest
    require_trust_in_settings(checkpoint, trust_code)
    settings = moved_settings(saved, out)
    settings["model"] = settings["model"] | _new_depths(saved.spec.config, growth)
    if settings["optimizer"]["depth_scaling"] == "stored":  # Those multipliers are another depth's.
        settings["optimizer"] = settings["optimizer"] | {"depth_scaling": "derived"}
    config = resolve_config(settings, [])
    record = _grown_record(saved, settings, config)
    origins = Origins(saved.spec, record.spec, growth.method)
    checkpoint.check_sizes()
    shards = whole_tensors(record.spec)
    origin_of = {shard: origins.of(shard.tensor) for shard in shards}
    missed = {shard.name: saved.missed_updates.get(each.source.name) for shard, each in origin_of.items()}
    fields = continuing(saved, record) | {"missed_updates": {name: n for name, n in missed.items() if n}}

    def state_of(shards: list[Shard]) -> list[OptimizerShard]:
        return grown_state(checkpoint, {shard: origin_of[shard] for shard in shards}, config.run.seed)

    with new_run(out, fields, checkpoint.tokenizer_definition(), shards, state_of) as (run, grown):
        change = logit_change(checkpoint, grown) if growth.method == "insert" else None
        run.event(
            "grow",
            saved.step,
            checkpoint=str(checkpoint.folder.absolute()),
            method=growth.method,
            layers={stack: {"from": was, "to": now} for stack, (was, now) in origins.layers.items()},
            logit_change=change and change.largest_change,
        )
    return Grown(checkpoint, grown.manifest, change)


def _new_depths(model: ModelConfig, growth: Growth) -> dict[str, int]:
    if growth.encoder_layers is not None and not model.encoder_layers:
        raise UserError(f"--encoder-layers is for an encoder-decoder; --layers grows this {model.arch}")
    depths = {"layers": growth.layers, "encoder_layers": growth.encoder_layers or model.encoder_layers}
    for key, count in depths.items():
        if count < getattr(model, key):
            raise UserError(
                f"--{key.replace('_', '-')} {count} is below the checkpoint's {getattr(model, key)}; "
                "grow only adds layers"
            )
    if all(count == getattr(model, key) for key, count in depths.items()):
        raise UserError(f"--layers {growth.layers} adds nothing: the checkpoint is that deep already")
    return depths


def _grown_record(saved: Manifest, settings: dict[str, dict[str, Any]], config: Config) -> RunRecord:
    """Returns the grown run's record, with the α, β and multipliers of the new depth."""
    fields = saved.model_dump(include=set(RunRecord.model_fields))
    traces = saved.traces
    if config.model.has_own_rule:  # Its constants and its instances depend on the depth.
        traces = replace(traces, rule=try_rule(OwnClass("residual", config.model), torch.device("cpu"))[0])
    spec = replace(saved.spec, config=config.model, constants=None, traces=traces)
    constants = {depth.stack: spec.constants_of(depth) for depth in config.model.stacks}
    fields |= {"megadeep": __version__, "config": settings, "constants": constants, "traces": traces}
    record = RunRecord.model_validate(fields)
    return record.with_scaling(Scaling.new(record.spec, config.optimizer, traits=saved.traits))
