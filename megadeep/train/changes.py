"""What may differ between a checkpoint's run and the run that loads it."""

import json
from dataclasses import replace
from typing import Any

from megadeep.checkpoint.manifest import Manifest, RunRecord
from megadeep.config.model import FREE_KEYS
from megadeep.config.training import TrainConfig
from megadeep.errors import UserError
from megadeep.optim.scaling import Scaling

_LOSS_KEYS = {f"model.{key}" for key in FREE_KEYS} | {"data.seq_len", "data.mask_rate"}
_LOSS_KEYS |= {"train.global_batch", "train.label_smoothing", "train.z_loss"}
# Besides the data and the optimizer: what a run's config.yaml would claim of steps trained without it.
_TRAINING_KEYS = _LOSS_KEYS | {"run.seed"}
_MULTIPLIER_KEYS = {"optimizer.name", "optimizer.norm_rate", "optimizer.branch_rate"}
_ONCE_ABSENT = {"rope_scaling", "tokens", "warmup_tokens"}  # A record without one of these had it at null.

Changes = dict[str, dict[str, Any]]


def refuse_incompatible(saved: RunRecord, now: RunRecord, path: object, weights_only: bool = False) -> None:
    if saved.tokenizer["fingerprint"] != now.tokenizer["fingerprint"]:
        raise UserError(
            f"data.tokenizer cannot change: {path} was trained with {saved.tokenizer['name']}, "
            f"and the data now uses another one ({now.tokenizer['name']})"
        )
    if (end := saved.tokenizer["end_id"]) != now.tokenizer["end_id"]:
        raise UserError(
            f"the end token cannot change: {path} was trained with id {end}, and the documents now "
            f"end with id {now.tokenizer['end_id']}; prepare it with the same --end-token"
        )
    was = fixed_settings(saved)
    for key, value in fixed_settings(pinned(saved, now, with_optimizer=False)).items():
        if key == "data.seq_len" and value != was[key]:
            if not weights_only:
                raise UserError(
                    f"data.seq_len cannot change under model.positions=learned: {path} has {was[key]}, not "
                    f"{value}. Set it back, or resize the table with train.init_from in another run.dir"
                )
        elif value != was[key]:
            raise UserError(
                f"{key} cannot change: {path} has {json.dumps(was[key])}, not {json.dumps(value)}. "
                "Set it back, or start a new model in another run.dir"
            )


def refuse_other_optimizer(saved: RunRecord, now: RunRecord, path: object) -> None:
    was, name = (record.config.get("optimizer", {}).get("name", "adamw") for record in (saved, now))
    if was != name:
        raise UserError(
            f"optimizer.name cannot change: {path} holds the state of {was}, not of {name}. "
            "Set it back, or take only the weights with train.init_from in another run.dir"
        )


def fixed_settings(run: RunRecord) -> dict[str, Any]:
    """With defaults worked out, so that `null` equals the value it stands for."""
    spec = run.spec
    model = spec.config
    values = model.model_dump(exclude=FREE_KEYS)
    constants = [spec.constants_of(depth) for depth in model.stacks]
    alphas, betas = zip(*constants, strict=True)
    values |= {"kv_heads": model.key_heads, "ffn_hidden": model.ffn_width, "vocab_size": spec.vocabulary.size}
    values |= {"embed_norm": model.has_embed_norm, "head_dim": model.head_width}
    # Last, so that a changed rule or depth is named before the constants that follow from it.
    derived = {"norm_eps": model.eps, "alpha": alphas, "beta": betas}
    values = {key: value for key, value in values.items() if key not in derived} | derived
    fixed = {f"model.{key}": value for key, value in values.items()}
    return fixed | {"data.seq_len": spec.seq_len if model.positions == "learned" else None}


def pinned(saved: RunRecord, now: RunRecord, with_optimizer: bool) -> RunRecord:
    """`now`, with the α, β and multipliers that `saved` derived, wherever the settings behind them stand."""
    changed, spec = changed_settings(saved, now).keys(), saved.spec
    if not changed & {"model.arch", "model.alpha", "model.beta"}:
        constants = {depth.stack: spec.constants_of(depth) for depth in spec.config.stacks}
        now = now.model_copy(update={"constants": constants})
    if not with_optimizer:
        return now
    optimizer = now.scaling.optimizer
    scaling = Scaling.new(now.spec.config, optimizer, now.constants, auto=saved.recipe)
    if scaling.recipe == saved.recipe and not changed & _MULTIPLIER_KEYS:
        scaling = replace(scaling, groups=saved.scaling.groups)
    return now.with_scaling(scaling)


def refuse_idle_change(saved: Manifest, now: RunRecord, data_changed: bool, path: object) -> None:
    """New settings for a run that has no step left would look as if they had been tried."""
    train = TrainConfig.model_validate(now.config["train"])
    done = (
        saved.step >= train.steps
        if train.steps is not None
        else saved.progress.tokens_read >= (train.tokens or 0)
    )
    stopped = not done and train.stop_after is not None and train.stop_after <= saved.step
    if not (done or stopped) or (stopped and len(now.phases) < len(saved.phases)):  # or a phase begins here
        return
    keys = [
        key for key in changed_settings(saved, now) if key in _TRAINING_KEYS or key.startswith("optimizer.")
    ]
    if keys := keys + ["the new data"] * data_changed:
        limit = "train.stop_after" if stopped else train.length_key
        raise UserError(
            f"{keys[0]} would apply to no step: {path} has reached {limit} already. "
            f"Raise {limit} to go on with it, or start a new run in another run.dir"
        )


def changed_settings(saved: RunRecord, now: RunRecord) -> Changes:
    changes = {
        f"{section}.{key}": {"from": was, "to": value}
        for section, settings in now.config.items()
        for key, value in settings.items()
        if (was := saved.config.get(section, {}).get(key, None if key in _ONCE_ABSENT else value)) != value
    }
    if saved.layout != now.layout:
        changes["layout"] = {"from": saved.layout, "to": now.layout}
    return changes


def moves_the_loss(key: str) -> bool:
    """Whether a change of this setting makes the earlier losses and gradient norms no guide to the next."""
    return key in _LOSS_KEYS
