"""Shrinking everything but the depth, until a step is quick and fits one process."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megadeep.config.fp8 import fp8_obstacle
from megadeep.config.layout import Layout
from megadeep.config.model import ModelConfig
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.model.cuts import model_flops
from megadeep.model.spec import VocabularySpec
from megadeep.plan.memory import rank_memory
from megadeep.plan.summary import setting_of, spec_of
from megadeep.text import byte_size

ALONE = Layout().degrees | {"sequence": False, "schedule": "1f1b", "zero": 1, "offload": False}
_FLOPS_PER_STEP = {"cpu": 5e10, "cuda": 1e14}
_LEAST_BATCH, _LEAST_LENGTH, _LEAST_HIDDEN, _LEAST_HEAD_WIDTH = 8, 64, 32, 16
_SHOWN = {"model": ("hidden", "heads", "kv_heads", "ffn_hidden", "experts.ffn_hidden"), "data": ("seq_len",)}
_SHOWN |= {"train": ("global_batch",)}


class Room(NamedTuple):
    device_type: str
    memory: int


def narrowed(
    config: Config, vocabulary: VocabularySpec, room: Room, keep_width: bool = False, examples: bool = False
) -> Config:
    """The first candidate that is quick and fits, or else the smallest."""
    # Pairs and examples are never cut, so a shorter length could leave none.
    for candidate in _candidates(config, keep_width, examples or config.model.arch == "encoder-decoder"):
        spec = spec_of(candidate, vocabulary, room.device_type)
        setting = setting_of(candidate, spec, Layout(), room.device_type == "cuda")
        memory = rank_memory(setting, 0).peak
        if (
            memory <= room.memory
            and 3 * model_flops(spec) * setting.load.tokens <= _FLOPS_PER_STEP[room.device_type]
        ):
            return candidate
    if memory > room.memory:
        raise UserError(
            f"even at model.hidden={candidate.model.hidden}, this depth needs about {byte_size(memory)} "
            f"in one process, and {byte_size(room.memory)} is free"
        )
    return candidate


def differences(config: Config, narrow: Config) -> dict[str, dict[str, Any]]:
    before, after = config.model_dump(), narrow.model_dump()
    for values in (before, after):
        values["model"]["experts.ffn_hidden"] = (values["model"]["experts"] or {}).get("ffn_hidden")
    return {
        f"{section}.{key}": {"from": before[section][key], "to": after[section][key]}
        for section, keys in _SHOWN.items()
        for key in keys
        if before[section][key] != after[section][key]
    }


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    values = config.sections()
    return Config.model_validate({name: values[name] | sections.get(name, {}) for name in values})


def _candidates(config: Config, keep_width: bool, keep_length: bool) -> Iterator[Config]:
    """The width goes last, because the stable learning rate depends on it most."""
    batch = config.train.global_batch
    yield (config := changed(config, parallel=ALONE, train={"micro_batch": batch, "compile": False}))
    while batch > _LEAST_BATCH:
        batch = max(_LEAST_BATCH, batch // 2)
        yield (config := changed(config, train={"global_batch": batch, "micro_batch": batch}))
    while config.data.seq_len > _LEAST_LENGTH and not keep_length:
        yield (config := changed(config, data={"seq_len": max(_LEAST_LENGTH, config.data.seq_len // 2)}))
    while (model := config.model).hidden > _LEAST_HIDDEN and not keep_width:
        width = min(model.head_width, _LEAST_HEAD_WIDTH) if model.heads < 4 else model.head_width
        heads = max(_LEAST_HIDDEN, model.hidden // 2) // width or 1
        try:
            config = resized(config, with_heads(model, heads, width))
        except UserError:  # FP8 allows no narrower model.
            return
        yield config


def resized(config: Config, keys: dict[str, Any]) -> Config:
    """The config with these `model` keys. Under FP8, its feed-forward's width is rounded up to fit."""
    if config.train.precision != "fp8":
        return changed(config, model=keys, parallel=ALONE)
    in_bf16 = changed(config, model=keys, parallel=ALONE, train={"precision": "bf16"})
    width = in_bf16.model.ffn_width
    fitted = changed(in_bf16, model={"ffn_hidden": width + -width % 16})
    if obstacle := fp8_obstacle(fitted.model):
        raise UserError(f"train.precision=fp8 does not suit this size: {obstacle}")
    return changed(fitted, train={"precision": "fp8"})


def with_heads(model: ModelConfig, heads: int, width: int) -> dict[str, Any]:
    """The keys that give a model `heads` heads of this width, and keep its proportions."""
    groups = model.heads // model.key_heads

    def in_proportion(size: int | None) -> int | None:
        return size and max(1, size * heads * width // model.hidden)

    experts = model.experts
    return {
        "hidden": heads * width,
        "heads": heads,
        "head_dim": None,
        "kv_heads": model.kv_heads and (heads // groups if heads % groups == 0 else 1),
        "ffn_hidden": in_proportion(model.ffn_hidden),
        "experts": experts and experts.model_dump() | {"ffn_hidden": in_proportion(experts.ffn_hidden)},
    }
