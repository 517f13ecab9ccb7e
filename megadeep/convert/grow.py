"""`megadeep grow`: from a checkpoint to the run folder of a larger model, at the same step."""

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
from megadeep.convert.upcycling import DEFAULT_ACTIVE, Upcycling, upcycled_experts
from megadeep.convert.widening import Widening
from megadeep.errors import UserError
from megadeep.model.own.classes import OwnClass
from megadeep.model.own.rule_trial import try_rule
from megadeep.optim.scaling import Scaling
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard
from megadeep.version import __version__


class Growth(NamedTuple):
    """The options of one `megadeep grow` command."""

    layers: int | None = None  # None: as before, as for the others
    encoder_layers: int | None = None
    method: Method = "insert"
    streams: int | None = None
    experts: int | None = None
    active: int | None = None


class Grown(NamedTuple):
    source: Checkpoint
    manifest: Manifest
    change: LogitChange | None  # unless layers were stacked


def grow(checkpoint: Checkpoint, out: Path, growth: Growth, trust_code: bool = False) -> Grown:
    """Writes the new run folder `out`, which appears only when it is whole."""
    saved = checkpoint.manifest
    require_trust_in_settings(checkpoint, trust_code)
    settings = moved_settings(saved, out)
    settings["model"] = settings["model"] | _new_sizes(saved.spec.config, growth)
    if settings["optimizer"]["depth_scaling"] == "stored":  # Those multipliers are another depth's.
        settings["optimizer"] = settings["optimizer"] | {"depth_scaling": "derived"}
    config = resolve_config(settings, [])
    _refuse_unread_copies(saved.spec.config, config.model)
    record = _grown_record(saved, settings, config)
    # The layers are added first, then the streams, and then the experts.
    upcycling = Upcycling(record.spec, saved.spec.config, config.run.seed)
    widening = Widening(upcycling.base, saved.spec.config.streams)
    is_deeper = config.model.stacks != saved.spec.config.stacks
    origins = Origins(saved.spec, widening.narrow, growth.method if is_deeper else "stack")
    checkpoint.check_sizes()
    shards = whole_tensors(record.spec)
    bases = {shard: Shard.of(base) for shard in shards if (base := upcycling.source(shard.tensor))}
    sources = {base: Shard.of(source) for base in bases.values() if (source := widening.source(base.tensor))}
    origin_of = {source: origins.of(source.tensor) for source in sources.values()}
    missed = {
        shard.name: saved.missed_updates.get(origin_of[sources[base]].source.name)
        for shard, base in bases.items()
        if base in sources
    }
    fields = continuing(saved, record) | {"missed_updates": {name: n for name, n in missed.items() if n}}

    def base_states(shards: list[Shard]) -> list[OptimizerShard]:
        narrow = {sources[shard]: origin_of[sources[shard]] for shard in shards if shard in sources}
        states = iter(grown_state(checkpoint, narrow, config.run.seed))
        return [widening.widened(shard, next(states) if shard in sources else None) for shard in shards]

    def state_of(shards: list[Shard]) -> list[OptimizerShard]:
        needed = list(dict.fromkeys(bases[shard] for shard in shards if shard in bases))
        states = dict(zip(needed, base_states(needed), strict=True))
        return [upcycling.upcycled(each, states[bases[each]] if each in bases else None) for each in shards]

    with new_run(out, fields, checkpoint.tokenizer_definition(), shards, state_of) as (run, grown):
        change = logit_change(checkpoint, grown) if growth.method == "insert" or not is_deeper else None
        run.event(
            "grow",
            saved.step,
            checkpoint=str(checkpoint.folder.absolute()),
            method=growth.method,
            layers={stack: {"from": was, "to": now} for stack, (was, now) in origins.layers.items()},
            streams={"from": saved.spec.config.streams, "to": config.model.streams},
            experts=growth.experts,
            logit_change=change and change.largest_change,
        )
    return Grown(checkpoint, grown.manifest, change)


def _new_sizes(model: ModelConfig, growth: Growth) -> dict[str, Any]:
    if growth.encoder_layers is not None and not model.encoder_layers:
        raise UserError(f"--encoder-layers is for an encoder-decoder; --layers grows this {model.arch}")
    sizes = {key: count for key in ("layers", "encoder_layers", "streams") if (count := getattr(growth, key))}
    if growth.active and not growth.experts:
        raise UserError("--active needs --experts")
    if not sizes and not growth.experts:
        raise UserError("say what to grow: --layers, --encoder-layers, --streams or --experts")
    options = {key: f"--{key.replace('_', '-')} {count}" for key, count in sizes.items()}
    for key, count in sizes.items():
        if count < getattr(model, key):
            raise UserError(f"{options[key]} is below the checkpoint's {getattr(model, key)}; grow only adds")
    if sizes.get("streams", 0) % model.streams:
        raise UserError(
            f"{options['streams']} is no multiple of the checkpoint's {model.streams}; "
            "grow gives each stream the same number of copies"
        )
    if growth.experts:
        return sizes | {"experts": upcycled_experts(model, growth.experts, growth.active or DEFAULT_ACTIVE)}
    if all(count == getattr(model, key) for key, count in sizes.items()):
        raise UserError(f"{' '.join(options.values())} adds nothing: the checkpoint has that many already")
    return sizes


def _refuse_unread_copies(old: ModelConfig, new: ModelConfig) -> None:
    """Each sublayer reads one copy of the old streams, and copies that none reads would stay equal."""
    sublayers = max(depth.sublayers for depth in new.stacks)
    if new.streams > max(old.streams, sublayers):
        raise UserError(
            f"--streams {new.streams} is more than the model's {sublayers} sublayers can tell apart; "
            "ask for fewer, or add layers with --layers"
        )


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
