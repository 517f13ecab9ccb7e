"""Defaults that follow from the model's size. docs/scaling.md gives the reasons and the measurements."""

import math
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from megadeep.config.model import ModelConfig
from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.config.training import TrainConfig

Settings = dict[str, Any]

# Valid values, which stand in until the rest of a config has been checked.
_STAND_INS: dict[str, Settings] = {
    "data": {"seq_len": 1},
    "train": {"global_batch": 1, "micro_batch": 1},
    "optimizer": {"lr": math.nextafter(math.inf, 0), "warmup_steps": 0},
}
DERIVED_KEYS = ("model.heads", *(f"{section}.{key}" for section, keys in _STAND_INS.items() for key in keys))

_TUNED_HIDDEN = 32
_TUNED_RATE = {"adamw": 5e-3, "muon": 1e-2}
_WIDEST_MEASURED = 256
_UNSCALED_SUBLAYERS = 8
_VALUES_IN_A_PASS = 1 << 30  # tokens × hidden × layers on one context rank: about 35 GB of activations
_LEAST_MICRO_BATCHES = 4  # so that a small batch can still be split over a few ranks


def with_derived(settings: Settings) -> Settings:
    """Fills in each derived key that is absent or null. Settings with a mistake get stand-ins instead."""
    filled = _filled(settings, _STAND_INS)
    with suppress(ValidationError):
        model = ModelConfig.model_validate(filled["model"])
        train = TrainConfig.model_validate(filled["train"])
        optimizer = OptimizerConfig.model_validate(filled["optimizer"])
        parallel = ParallelConfig.model_validate(filled["parallel"])
        if not isinstance(settings["data"], dict):
            return filled
        given = settings["data"].get("seq_len")
        length = math.ceil(given) if isinstance(given, int | float) and 1 <= given < 2**63 else seq_len(model)
        batch = (
            global_batch(model, length) if _lacks(settings["train"], "global_batch") else train.global_batch
        )
        steps = train.steps if train.tokens is None else train.tokens // (batch * length)
        derived: dict[str, Settings] = {
            "data": {"seq_len": length},
            "train": {"global_batch": batch, "micro_batch": micro_batch(model, parallel, length, batch)},
            "optimizer": {"lr": learning_rate(model, optimizer), "warmup_steps": warmup(model, steps or 0)},
        }
        return _filled(settings, derived)
    return filled


def seq_len(model: ModelConfig) -> int:
    """About twice the hidden size, at which attention takes a small share of a layer's work."""
    return min(4096, max(64, _nearest_power_of_two(2 * model.hidden)))


def global_batch(model: ModelConfig, length: int) -> int:
    """Half a million tokens for a billion parameters, growing as their ⅔ power."""
    parameters = 12 * (model.layers + model.encoder_layers) * model.hidden**2
    return max(8, _nearest_power_of_two(parameters ** (2 / 3) / (2 * length)))


def micro_batch(model: ModelConfig, parallel: ParallelConfig, length: int, batch: int) -> int:
    """The largest power of two that divides a data rank's share of the batch, and is likely to fit a GPU."""
    share = max(1, batch // (parallel.data or parallel.expert))
    passes = max(_LEAST_MICRO_BATCHES, parallel.pipeline_schedule.least_micro_batches)
    fitting = (
        _VALUES_IN_A_PASS
        * parallel.context
        // (length * model.hidden * (model.layers + model.encoder_layers))
    )
    most = max(1, min(fitting, share // passes))
    return math.gcd(share, 1 << most.bit_length() - 1)


def learning_rate(model: ModelConfig, optimizer: OptimizerConfig) -> float:
    """The rate that suits hidden 32, lowered for whatever width and depth the multipliers do not cover."""
    # Nothing is known of a user's optimizer, so it gets AdamW's rate, and the log warns of that.
    tuned = _TUNED_RATE["adamw" if optimizer.has_own_class else optimizer.name]
    rate = tuned * min(1, _TUNED_HIDDEN / (optimizer.base_hidden or model.hidden))
    if model.hidden > _WIDEST_MEASURED and optimizer.name == "muon":
        rate /= 2  # Such models train for far longer than the runs in which its best rate was found.
    if optimizer.depth_scaling != "derived" or model.residual == "post-ln":
        rate *= min(1, _UNSCALED_SUBLAYERS / max(depth.sublayers for depth in model.stacks)) ** 0.5 / 4
    return float(f"{rate:.3g}")


def warmup(model: ModelConfig, steps: int) -> int:
    """Returns the default warm-up: `model.hidden` steps, but at most a tenth of the run."""
    return min(model.hidden, steps // 10)


def _nearest_power_of_two(value: float) -> int:
    return 2 ** max(0, round(math.log2(value)))


def _lacks(section: Settings, key: str) -> bool:
    return section.get(key) is None


def _filled(settings: Settings, values: dict[str, Settings]) -> Settings:
    return settings | {
        name: section | {key: value for key, value in keys.items() if _lacks(section, key)}
        for name, keys in values.items()
        if isinstance(section := settings[name], dict)
    }
