"""Turns what earlier releases stored into today's formats. No other module knows of those releases.

Format 1 is the first release's and format 2 the second's. docs/checkpoint-format.md lists the differences.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from megadeep.checkpoint.identity import Identity, new_id
from megadeep.config import yaml_text
from megadeep.config.data import DataConfig
from megadeep.config.loading import dotted, sections
from megadeep.config.model import ModelConfig
from megadeep.description.traced import OwnTensor, Trace, Traces
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec, VocabularySpec

if TYPE_CHECKING:
    from megadeep.data.tasks.span import Task

Json = dict[str, Any]
Read = Callable[[str], bytes]  # a file of the run folder or mirror, by its name; empty if it is absent

UNMARKED = "unmarked"  # the run id of a checkpoint that was saved without one

# Their defaults, or their values in a shipped config, have moved since. A stored run keeps its own.
_MOVED = {
    "model": "positions activation norm bias embed_norm tie_embeddings beta_placement ffn_hidden ffn_ratio",
    "optimizer": "name lr min_lr warmup_steps schedule decay_share betas base_hidden depth_scaling",
    "train": "steps",
}
_CONVERSIONS = ("import", "grow", "average")
_MOST_TOKENS_SUMMED = 2**28


def manifest(content: Json, checksum: str, read: Read) -> Json:
    """Today's fields for a manifest of any format."""
    config = {name: _defaults(name) | content["config"].get(name, {}) for name in sections()}
    if "traces" not in content:
        content = content | {
            "traces": _traces(ModelConfig.model_validate(config["model"]), content["tensors"])
        }
    if content["version"] > 2:
        return content | {"config": config}
    content, read = dict(content), cache(read)  # Each read may be a request to a store.
    model, optimizer = ModelConfig.model_validate(config["model"]), config["optimizer"]
    typed = optimizer["depth_scaling"]
    recipe = content.pop("depth_scaling", None) or ("fitted" if typed == "auto" else typed)
    optimizer["depth_scaling"] = "stored" if recipe == "fitted" else recipe
    if content.get("constants") is None:
        content["constants"] = {
            depth.stack: ModelSpec(model, VocabularySpec(1), 1).constants_of(depth) for depth in model.stacks
        }
    if content.get("lr_multipliers") is None:
        content["lr_multipliers"] = _fitted_multipliers(model, optimizer, flat=recipe == "none")
    if content["step"] and not content.get("tokens_read"):
        per_step, step = config["train"]["global_batch"] * config["data"]["seq_len"], content["step"]
        tokens = content["tokens"] if model.arch == "decoder" else step * per_step
        warm_steps = min(step, max(1, optimizer["warmup_steps"]))
        content |= {"tokens_read": tokens, "tokens_in_warmup": tokens * warm_steps // step}

    spikes, callbacks = dict(content.pop("monitor", {})), dict(content.get("callbacks", {}))
    skipped, milestones = spikes.pop("skipped", []), callbacks.pop("megadeep.Checkpointer", {})
    events = _events(read)
    ends = [each["step"] for each in events if each["event"] in (*_CONVERSIONS, "phase", "end")]
    return content | {
        "config": config,
        "run_id": UNMARKED,
        "checkpoint_id": checksum,
        "skipped": skipped,
        "milestones": sorted({*milestones.get("milestones", ()), *(n for n in ends if n <= content["step"])}),
        "callbacks": callbacks | {"megadeep.SpikeRecovery": spikes},
        "history": _history(config, run_config(_settings(read), read)),
    }


def _traces(model: ModelConfig, tensors: Json) -> Traces:
    """Builds traces of a user's classes for a checkpoint that stored none.

    Its tensors had no roles, and one that was stored flat trained as a vector. The run keeps that.
    """
    branches = {}
    for sublayer in model.own_branches:
        prefix = f"{model.stacks[0].stack}.layers.0.{sublayer}."
        own = tuple(
            OwnTensor.of(name.removeprefix(prefix), tuple(each["shape"]), name.endswith(".bias"), trains=True)
            for name, each in tensors.items()
            if name.startswith(prefix)
        )
        branches[sublayer] = Trace(own, flops=2 * sum(math.prod(each.shape) for each in own))
    return Traces(branches)


def ids_of(content: Json) -> tuple[str, str]:
    """The run id and the checkpoint id of a manifest of any format."""
    return content.get("run_id", UNMARKED), content.get("checkpoint_id") or content["checksum"]


def run_config(settings: Json, read: Read) -> Json:
    """Today's settings for those in a run folder's config.yaml."""
    optimizer, train, run = (settings.get(name) for name in ("optimizer", "train", "run"))
    if not (isinstance(optimizer, dict) and isinstance(train, dict) and isinstance(run, dict)):
        return settings
    if "ffn_ratio" in (settings.get("model") or {}):  # Only today's files have this key.
        return settings
    made = [each for each in _events(read)[:1] if each["event"] in _CONVERSIONS]
    if made and not (train.get("init_from") or train.get("branch_from")):
        train = train | {"init_from": f"{run.get('dir')}/checkpoints/step-{made[0]['step']:08d}"}
    upgraded = settings | {"optimizer": _without_recipe(optimizer), "train": train}
    if isinstance(phases := settings.get("phases"), list):
        upgraded["phases"] = [
            phase | {"set": _with_todays_recipe(phase["set"])}
            if isinstance(phase, dict) and isinstance(phase.get("set"), dict)
            else phase
            for phase in phases
        ]
    return upgraded


def identity(read: Read) -> Identity | None:
    """Works out the identity of a run folder or mirror that has no record of it.

    Returns None if no earlier release wrote there.
    """
    settings, marks = _settings(read), read("mirror-id").decode(errors="replace").split()
    if not (marks or _events(read)):
        return None
    place = settings.get("run", {}).get("dir", "/")
    mirror = settings.get("checkpoint", {}).get("mirror") if marks else None
    return Identity(ids=(UNMARKED, marks[0] if marks else new_id()), places=(place,), mirror=mirror)


def mirror_record(read: Read, copies: Callable[[], dict[int, Any]]) -> Json | None:
    """The record of a mirror that has none. `copies` lists the whole checkpoints there."""
    if not read("mirror-id") or (found := identity(read)) is None:
        return None
    settings = run_config(_settings(read), read)
    return {"identity": found, "run_dir": found.place, "settings": settings, "checkpoints": copies()}


def data_position(saved_data: Json, saved_config: Json, tasks: Sequence["Task"]) -> Json:
    """A manifest's `data` with its `order`. Format 1 has none, as it read one order from sample 0 on.

    `tasks` are the training shards of today's data, which supply the sizes that were not stored.
    """
    if "order" in saved_data:
        return saved_data
    from megadeep.data.content import Content
    from megadeep.data.sampling.schedule import DataSchedule, ShardPosition, pool_shares

    config = DataConfig.model_validate(saved_config["data"])
    share = config.valid_share
    unit = "pairs" if "pairs" in saved_data["train"][0] else "tokens"
    fingerprints = {task.corpus.content.fingerprint for task in tasks}
    by_name = {task.corpus.name: task for task in tasks}
    shards = []
    for number, (source, saved) in enumerate(zip(config.sources, saved_data["train"], strict=True)):
        fingerprint, cut = saved["fingerprint"], saved[unit]
        slots = cut + (saved_data["valid"][number][unit] if share else 0)
        tokens, cut_token = (slots, cut) if unit == "tokens" else (0, 0)  # 0: to be counted once it is found
        content = Content(fingerprint, tokens, slots=slots)
        name = str(source.path)
        task = by_name.get(name) or by_name.get(name.removesuffix(".bin").removesuffix(".idx"))
        if fingerprint not in fingerprints and task and slots <= task.slots:
            tokens = task.tokens(0, slots)[1]
            if _began_as(task, tokens, fingerprint):
                content = replace(Content.of(task.corpus.tokens, fingerprint, tokens), slots=slots)
                cut_token = task.tokens(0, cut)[1]
        shards.append(ShardPosition(content, cut, cut_token, share))
    length = config.seq_len if unit == "tokens" else 1
    overlap = int(saved_config["model"]["arch"] == "decoder")
    pools = pool_shares([source.weight for source in config.sources], [1] * len(shards))
    order = DataSchedule(0, saved_config["run"]["seed"], length, overlap, pools, tuple(shards))
    return saved_data | {"order": order.to_json()}


def predates_lanes(saved_data: Json) -> bool:
    """Whether a manifest's `data` is of a run that began before lanes, which would change its order."""
    return bool(saved_data) and "outlook" not in saved_data.get("order", {})


def first_sample(step: int, events: Iterable[Json], saved_step: int, samples: int, batch: int) -> int:
    """Works out the first sample of a step that was logged without it.

    That is possible only if the run never rolled back, or changed its data, seed or batch size.
    """
    keys = ("data.", "run.seed", "train.global_batch")
    moved = any(
        event.get("event") == "rollback"
        or event.get("data_changed")
        or any(key.startswith(keys) for key in event.get("changes", ()))
        for event in events
    )
    if moved or samples != saved_step * batch:
        raise UserError(
            "this step was logged without its sample numbers, and they cannot be worked out: the run has "
            "rolled back, or changed its data, seed or batch size"
        )
    return (step - 1) * batch


def event(logged: Json) -> Json:
    """A line of events.jsonl. Format 1's rollbacks give only the ranges that were skipped."""
    if logged.get("event") != "rollback" or "samples_given_up" in logged:
        return logged
    with suppress(KeyError, TypeError, ValueError):  # Someone else's line.
        return logged | {"samples_given_up": sum(stop - start for start, stop in logged["skipped"])}
    return logged


def _defaults(section: str) -> Json:
    """A key that a release lacked has a default that does what that release did."""
    fields = sections()[section].model_fields
    optional = {key: each for key, each in fields.items() if not each.is_required()}
    defaults = {key: each.get_default(call_default_factory=True) for key, each in optional.items()}
    return json.loads(json.dumps(defaults))


def _fitted_multipliers(model: ModelConfig, optimizer: Json, flat: bool) -> dict[str, float]:
    """Format 1's learning-rate multipliers, which it did not store."""
    fitted = None if flat else {"deepnorm": (200, 0.8), "deepnorm-skip": (24, 0.5)}.get(model.residual)
    table = {}
    for depth in model.stacks:
        norms = min(1.0, 24 / depth.sublayers) if fitted else 1.0
        branches = min(1.0, (fitted[0] / depth.sublayers) ** fitted[1]) if fitted else 1.0
        for group, key, rate in (("stream_norms", "norm_rate", norms), ("branches", "branch_rate", branches)):
            table[f"{depth.stack}.{group}"] = rate if optimizer[key] is None else optimizer[key]
    return table


def _without_recipe(optimizer: Json) -> Json:
    """`auto` meant whatever the run had begun with, which an absent key means today."""
    recipe = optimizer.get("depth_scaling")
    rest = {key: value for key, value in optimizer.items() if key != "depth_scaling"}
    return rest if recipe in ("auto", None) else rest | {"depth_scaling": _todays(recipe)}


def _with_todays_recipe(keys: Json) -> Json:
    return {key: _todays(value) if key == "optimizer.depth_scaling" else value for key, value in keys.items()}


def _todays(recipe: Any) -> Any:
    return "stored" if recipe in ("auto", "fitted") else recipe


def _history(config: Json, given: Json) -> Json:
    """Nothing says which of the `given` settings were overrides, so each of them may have been one."""
    first, values = dotted(config) | dotted(given), dotted(config)
    origins = [
        f"{kind} {spelling}"
        for kind in ("init_from", "branch_from")
        if (path := first[f"train.{kind}"])
        for spelling in (path, os.path.relpath(path, first["run.dir"]))
    ]
    defaults = {
        key: first[key] for name, keys in _MOVED.items() for key in (f"{name}.{k}" for k in keys.split())
    }
    if defaults["train.steps"] is None:
        del defaults["train.steps"]
    overrides = {key: {"typed": None, "step": 0, "tokens_read": 0} for key in values}
    return {"given": given, "overrides": overrides, "defaults": defaults, "origin": origins}


def _settings(read: Read) -> Json:
    with suppress(UserError, UnicodeDecodeError):
        settings = yaml_text.parse(read("config.yaml").decode(), "config.yaml")[0]
        if isinstance(settings, dict) and all(isinstance(settings.get(name), dict) for name in sections()):
            return settings
    return {}


def _events(read: Read) -> list[Json]:
    events = []
    for line in read("events.jsonl").splitlines():
        with suppress(ValueError, TypeError, KeyError):
            logged = json.loads(line)
            events.append({"event": logged["event"], "step": int(logged["step"]), "time": logged["time"]})
    return events


def _began_as(task: "Task", count: int, fingerprint: str) -> bool:
    """Whether the corpus is one of `count` tokens with that fingerprint, and more after them."""
    import numpy as np

    from megadeep.data.content import checksum
    from megadeep.data.indexed.scanning import probed_fingerprint

    tokens, tokenizer = task.corpus.tokens, task.corpus.tokenizer
    if tokenizer is None:
        return probed_fingerprint(tokens, count) == fingerprint
    if count > _MOST_TOKENS_SUMMED:
        return False
    # Text that is appended to a text file takes the place of its end token.
    return checksum(tokens, count - 1, np.array(tokenizer.end_id, tokens.dtype).tobytes()) == fingerprint
