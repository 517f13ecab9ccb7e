"""What may differ between a checkpoint's run and the run that loads it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megadeep.checkpoint.manifest import Manifest, RunRecord
from megadeep.config.model import FREE_KEYS
from megadeep.config.programme import PhasePlan
from megadeep.config.training import TrainConfig
from megadeep.data.tokenizer.core import token_name
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.optim.scaling import Scaling

_LOSS_KEYS = {f"model.{key}" for key in FREE_KEYS} | {"model.experts", "data.seq_len", "data.mask_rate"}
_LOSS_KEYS |= {"train.global_batch", "train.label_smoothing", "train.z_loss", "train.loss_class"}
_LOSS_KEYS |= {"train.freeze"}  # It moves the gradient norm.
# Besides the data and the optimizer: what a run's config.yaml would claim of steps trained without it.
_TRAINING_KEYS = _LOSS_KEYS | {"run.seed"}
_MULTIPLIER_KEYS = {f"optimizer.{key}" for key in ("name", "depth_scaling", "norm_rate", "branch_rate")}

Changes = dict[str, dict[str, Any]]
_GROWN = ("model.layers", "model.encoder_layers", "model.streams")


def refuse_other_tokens(saved: RunRecord, now: RunRecord, path: object) -> None:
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
    if (start := saved.tokenizer.get("start_id")) != (other := now.tokenizer.get("start_id")):
        raise UserError(
            f"the start token cannot change: {path} was trained with {token_name(start)} before each text, "
            f"and the prepared data has {token_name(other)}; prepare it with the checkpoint's tokenizer.json"
        )


def refuse_incompatible(saved: RunRecord, now: RunRecord, path: object, weights_only: bool = False) -> None:
    refuse_other_tokens(saved, now, path)
    was = fixed_settings(saved)
    for key, value in fixed_settings(pinned(saved, now, with_optimizer=False)).items():
        if key == "data.seq_len" and value != was[key]:
            if not weights_only:
                raise UserError(
                    f"data.seq_len cannot grow under model.positions=learned: {path} has {was[key]}, not "
                    f"{value}. Set it back, or resize the table with train.init_from in another run.dir"
                )
        elif value != was[key]:
            raise UserError(
                f"{key} cannot change: {path} has {json.dumps(was[key])}, not {json.dumps(value)}. "
                + (
                    "Set it back, or load only the tensors that match with train.init_partial=true"
                    if weights_only
                    else "Set it back, or start a new model in another run.dir"
                )
                + ". `megadeep grow` adds layers or streams to a trained model"
                * (key in _GROWN and value > was[key])
                + ". `megadeep grow --experts` turns a dense model into a mixture"
                * (key == "model.experts.count" and was[key] is None)
            )
    _refuse_other_rule(saved, now, path)


def refuse_other_tensors(earlier: ModelSpec, now: ModelSpec) -> None:
    """Refuses a phase whose `model.options` give a user's class other parameters."""
    if now.config.own_classes:
        was, present = ({(each.name, each.shape) for each in spec.tensors()} for spec in (earlier, now))
        if was != present:
            raise UserError(
                f"model.options cannot add, remove or reshape a parameter: {min(was ^ present)[0]}"
            )


def _refuse_other_rule(saved: RunRecord, now: RunRecord, path: object) -> None:
    """A run keeps the constants and multipliers that it began with, so an edit of those would do nothing."""
    if saved.traces.rule and now.traces.rule:
        for name in ("constants", "lr_multipliers", "stream_norm", "input_norm"):
            was, present = (getattr(each.traces.rule, name) for each in (saved, now))
            if _rounded(was) != _rounded(present):
                raise UserError(
                    f"model.residual={now.config['model']['residual']} has changed its {name}: {path} has "
                    f"{json.dumps(was)}, not {json.dumps(present)}. Set that back, or load those weights "
                    "with train.init_from and train.init_partial=true in another run.dir"
                )


def _rounded(value: Any) -> Any:
    """Returns it as JSON values, without the last digits, in which two hosts' powers may differ."""
    return json.loads(json.dumps(value), parse_float=lambda text: f"{float(text):.9g}")


def refuse_unfit(saved: Manifest, now: RunRecord, path: object, weights_only: bool) -> None:
    """Refuses a checkpoint that a run with these settings cannot go on from."""
    refuse_incompatible(saved, now, path, weights_only)
    if weights_only:
        return
    weights_alone = "take only the weights with train.init_from in another run.dir"
    was, name = (record.config["optimizer"]["name"] for record in (saved, now))
    if saved.updates and was != name:
        raise UserError(
            f"optimizer.name cannot change: {path} holds the state of {was}, not of {name}. "
            f"Set it back, or {weights_alone}"
        )
    had, has = (
        f"state {each.state}, whole_matrices={each.whole_matrices}" for each in (saved.traits, now.traits)
    )
    if saved.updates and had != has:
        raise UserError(
            f"optimizer.name={name} has changed since {path} was saved: it had {had}, and now has {has}. "
            f"Change it back, or {weights_alone}"
        )
    train = TrainConfig.model_validate(now.config["train"])
    read = saved.tokens_before_last_step  # The last step may pass `train.tokens`.
    if saved.step > train.steps if train.steps is not None else read >= (train.tokens or 0):
        raise UserError(f"{train.length} is before the checkpoint {path}. Raise it, or {weights_alone}")


def fixed_settings(run: RunRecord) -> dict[str, Any]:
    """Returns the settings that the weights depend on, with each `null` replaced by its actual value."""
    spec = run.spec
    model = spec.config
    values = model.model_dump(exclude=FREE_KEYS | {"ffn_ratio", "experts"}) | model.fixed_expert_keys()
    constants = [spec.constants_of(depth) for depth in model.stacks]
    alphas, betas = zip(*constants, strict=True)
    values |= {"kv_heads": model.key_heads, "ffn_hidden": model.ffn_width, "vocab_size": spec.vocabulary.size}
    values |= {"embed_norm": model.has_embed_norm, "head_dim": model.head_width}
    # Last, so that a changed rule or depth is named before the constants that follow from it.
    derived = {"norm_eps": model.eps, "alpha": alphas, "beta": betas}
    values = {key: value for key, value in values.items() if key not in derived} | derived
    fixed = {f"model.{key}": value for key, value in values.items()}
    return fixed | {"data.seq_len": spec.context if model.positions == "learned" else None}


def pinned(saved: RunRecord, now: RunRecord, with_optimizer: bool) -> RunRecord:
    """`now`, with the α, β and multipliers that `saved` derived, wherever the settings behind them stand."""
    changed, spec = changed_settings(saved, now).keys(), saved.spec
    if not changed & {"model.arch", "model.alpha", "model.beta"}:
        constants = {depth.stack: spec.constants_of(depth) for depth in spec.config.stacks}
        now = now.model_copy(update={"constants": constants})
    if not with_optimizer:
        return now
    now = now.model_copy(update={"traces": now.traces.with_roles_of(saved.traces)})
    scaling = Scaling.new(now.spec, now.scaling.optimizer, saved.scaling.groups, now.traits)
    if not changed & _MULTIPLIER_KEYS and saved.traits.whole_matrices == now.traits.whole_matrices:
        scaling = replace(scaling, groups=saved.scaling.groups)
    return now.with_scaling(scaling)


def refuse_idle_change(saved: Manifest, now: RunRecord, data_changed: bool, path: object) -> None:
    """Refuses new settings for a run with no step left, as they would look as if they had been tried."""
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


def refuse_idle_profile(phases: Sequence[PhasePlan]) -> None:
    """Refuses a step in `train.profile` that is not still to be trained."""
    asked = {step for phase in phases for step in phase.config.train.profile}
    traced = {n for phase in phases for n in phase.config.train.profile if phase.start < n <= phase.stop}
    if asked - traced:
        raise UserError(
            f"train.profile lists step {min(asked - traced):,}, which would not be traced: "
            f"this start trains steps {phases[0].start + 1:,} to {phases[-1].stop:,}"
        )


def changed_settings(saved: RunRecord, now: RunRecord) -> Changes:
    changes = {
        f"{section}.{key}": {"from": was, "to": value}
        for section, settings in now.config.items()
        for key, value in settings.items()
        if (was := saved.config[section][key]) != value
    }
    if saved.layout != now.layout:
        changes["layout"] = {"from": saved.layout, "to": now.layout}
    return changes


def shapes_the_run(key: str) -> bool:
    """Whether two commands that differ in this setting are two experiments."""
    of_data = key.startswith("data.") and key != "data.valid_samples"
    return key in _TRAINING_KEYS or of_data or key.startswith(("model.", "optimizer."))


def moves_the_loss(key: str) -> bool:
    """Whether a change of this setting makes the earlier losses and gradient norms no guide to the next."""
    return key in _LOSS_KEYS
