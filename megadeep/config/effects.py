"""Refuses a setting that would have no effect, given the other settings."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from megadeep.config.whole import Config
from megadeep.errors import UserError


def _uses_ffn_width(config: Config) -> bool:
    experts, stacks = config.model.experts, config.model.stacks
    if experts is None or experts.ffn_hidden is None:
        return True
    return any(len(experts.mixture_layers(depth.layers)) < depth.layers for depth in stacks)


def _has_window(config: Config) -> bool:
    return bool(config.model.window) and config.model.full_attention_first < config.model.layers


def _reaches_a_full_layer(config: Config) -> bool:
    model = config.model
    every = model.full_attention_every
    return bool(model.window and every and model.layers // every > model.full_attention_first // every)


def _balance(config: Config) -> str | None:
    return config.model.experts.balance if config.model.experts else None


# What each needs in order to act. The rest of the layout is left out, so that one command suits any cluster.
_NEEDS: dict[str, tuple[str, Callable[[Config], bool]]] = {
    "run.attention": (
        "a GPU and the built-in attention",
        lambda c: c.run.device != "cpu" and c.model.attention_class is None,
    ),
    "model.rope_base": ("model.positions=rope", lambda c: c.model.positions == "rope"),
    "model.window": ("a layer that is not left to full attention", _has_window),
    "model.full_attention_every": ("model.window", _has_window),
    "model.full_attention_first": ("model.window", lambda c: bool(c.model.window)),
    "model.ffn_hidden": ("a dense layer, or model.experts.ffn_hidden=null", _uses_ffn_width),
    "model.ffn_ratio": (
        "model.ffn_hidden=null, and in a mixture a dense layer or model.experts.ffn_hidden=null",
        lambda c: c.model.ffn_hidden is None and _uses_ffn_width(c),
    ),
    "model.experts.balance_rate": ("model.experts.balance=bias", lambda c: _balance(c) == "bias"),
    "model.experts.balance_weight": ("model.experts.balance=sequence", lambda c: _balance(c) == "sequence"),
    "model.options": ("a class of your own that reads it", lambda c: bool(c.own_code)),
    "data.mask_rate": ("model.arch=encoder", lambda c: c.model.arch == "encoder"),
    "data.pair_keys": ("model.arch=encoder-decoder", lambda c: c.model.arch == "encoder-decoder"),
    "data.key": ("documents; pairs take data.pair_keys", lambda c: c.model.arch != "encoder-decoder"),
    "parallel.chunks": (
        "parallel.schedule=interleaved or zero-bubble",
        lambda c: c.parallel.schedule in ("interleaved", "zero-bubble"),
    ),
    "train.eval_every": (
        "data.valid or train.benchmarks",
        lambda c: bool(c.data.valid_share or c.data.valid_sets or c.train.benchmarks),
    ),
    **dict.fromkeys(
        ("optimizer.min_lr", "optimizer.decay_steps", "optimizer.decay_tokens"),
        (
            "an optimizer.schedule that decays, and is built in",
            lambda c: c.optimizer.schedule != "constant" and not c.optimizer.has_own_schedule,
        ),
    ),
    **dict.fromkeys(
        ("optimizer.decay_share", "optimizer.decay_shape"),
        ("optimizer.schedule=wsd", lambda c: c.optimizer.schedule == "wsd"),
    ),
    "optimizer.momentum": ("optimizer.name=muon", lambda c: c.optimizer.name != "adamw"),
    "optimizer.options": ("your own class in optimizer.name", lambda c: c.optimizer.has_own_class),
    "train.init_partial": ("train.init_from", lambda c: c.train.init_from is not None),
    "optimizer.warmup_steps": ("optimizer.warmup_tokens=null", lambda c: c.optimizer.warmup_tokens is None),
}
# What some need of the model's depth as well.
_NEEDS_DEPTH: dict[str, tuple[str, Callable[[Config], bool]]] = {
    "model.full_attention_every": (
        "enough model.layers for it to give one of them full attention",
        _reaches_a_full_layer,
    ),
}


def refuse_without_effect(key: str, phases: Sequence[Config], at_any_depth: bool = False) -> None:
    """Raises `UserError` if `key`, as the first of `phases` sets it, has no effect in any of them.

    Zero, null and the key's default always pass. With `at_any_depth`, so does what more layers would use.
    """
    key = "".join(key.partition(".options")[:2])
    if key not in _NEEDS:
        return
    name, _, field = key.rpartition(".")
    section = attrgetter(name)(phases[0])
    value = getattr(section, field)
    if not value or value == type(section).model_fields[field].default:
        return
    for needed, acts in filter(None, (_NEEDS[key], None if at_any_depth else _NEEDS_DEPTH.get(key))):
        if not any(map(acts, phases)):
            raise UserError(f"{key} would have no effect: it needs {needed}")
