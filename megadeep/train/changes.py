"""What may differ between a checkpoint's run and the run that loads it."""

import json
from pathlib import Path
from typing import Any

from megadeep.checkpoint.manifest import RunRecord
from megadeep.errors import UserError

# Model settings that shape the training, not the function that the weights compute.
_FREE_MODEL_KEYS = {"dropout", "embedding_gradient", "attend_across_documents"}
_LOSS_KEYS = {f"model.{key}" for key in _FREE_MODEL_KEYS} | {"data.seq_len", "data.mask_rate"}
_LOSS_KEYS |= {"train.global_batch", "train.label_smoothing", "train.z_loss"}
Changes = dict[str, dict[str, Any]]


def refuse_incompatible(saved: RunRecord, now: RunRecord, path: Path) -> None:
    if saved.tokenizer["fingerprint"] != now.tokenizer["fingerprint"]:
        raise UserError(
            f"data.tokenizer cannot change: {path} was trained with {saved.tokenizer['name']}, "
            f"and the data now uses another one ({now.tokenizer['name']})"
        )
    was = _fixed(saved)
    for key, value in _fixed(now).items():
        if value != was[key]:
            raise UserError(
                f"{key} cannot change: {path} has {json.dumps(was[key])}, not {json.dumps(value)}. "
                "Set it back, or start a new model in another run.dir"
            )


def _fixed(run: RunRecord) -> dict[str, Any]:
    """With defaults worked out, so that `null` equals the value it stands for."""
    spec = run.spec
    model = spec.config
    values = model.model_dump(exclude=_FREE_MODEL_KEYS)
    constants = [model.constants(depth) for depth in model.stacks]
    alphas, betas = zip(*constants, strict=True)
    values |= {"kv_heads": model.key_heads, "ffn_hidden": model.ffn_width, "vocab_size": spec.vocabulary.size}
    # Last, so that a changed rule or depth is named before the constants that follow from it.
    derived = {"norm_eps": model.eps, "alpha": alphas, "beta": betas}
    values = {key: value for key, value in values.items() if key not in derived} | derived
    fixed = {f"model.{key}": value for key, value in values.items()}
    return fixed | {"data.seq_len": spec.seq_len if model.positions == "learned" else None}


def changed_settings(saved: RunRecord, now: RunRecord) -> Changes:
    changes = {
        f"{section}.{key}": {"from": saved.config[section][key], "to": value}
        for section, settings in now.config.items()
        for key, value in settings.items()
        if saved.config.get(section, {}).get(key, value) != value
    }
    if saved.layout != now.layout:
        changes["layout"] = {"from": saved.layout, "to": now.layout}
    return changes


def moves_the_loss(key: str) -> bool:
    """Whether a change of this setting makes the earlier losses and gradient norms no guide to the next."""
    return key in _LOSS_KEYS
