"""Turns a DeepSpeed config's keys into settings. A value of None leaves a key as the base config has it."""

from collections.abc import Callable
from typing import Any

from megadeep.errors import UserError
from megadeep.migrate.ds_config.keys import Keys
from megadeep.migrate.translation import FP16_NOTE, Translation
from megadeep.migrate.unknown import shown

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_DEFAULT_LR = 1e-3

Settings = dict[str, Any]


def translate_beside_flags(keys: Keys, result: Translation) -> None:
    """Megatron-DeepSpeed makes the batches, the optimizer and the schedule from its flags."""
    for key, value in _stated(_engine(keys, result)).items():
        if key == "train.precision" and value != "fp32" and result.settings[key] == "fp8":
            continue
        if result.settings.get(key, value) != value:
            result.remark(
                key, f"DeepSpeed goes by its config's {value}, and not the flags' {result.settings[key]}"
            )
        result.settings[key] = value
    if "gradient_clipping" not in keys:
        result.remark(
            "gradient_clipping",
            f"it is absent, so the run clips at the flags' {result.settings['optimizer.clip_norm']}. "
            "DeepSpeed ignores --clip-grad, and clips at 1.0, or in its older releases not at all",
        )
    keys.finish(result, "Megatron-LM's flags decide it")


def translate_alone(keys: Keys, result: Translation, data_ranks: Callable[[], int | None]) -> None:
    """`data_ranks` returns None if their number is not known."""
    result.settings |= _stated(_engine(keys, result) | _optimizer(keys, result) | _scheduler(keys, result))
    if "optimizer.lr" in result.settings:
        result.settings |= {"optimizer.depth_scaling": "none", "optimizer.base_hidden": None}
        if result.settings.get("optimizer.schedule") == "constant":
            result.settings["optimizer.min_lr"] = None  # The base config's may lie above this rate.
    if "optimizer.warmup_steps" in result.settings:
        result.settings["optimizer.warmup_tokens"] = None
    if "optimizer.decay_steps" in result.settings:
        result.settings["optimizer.decay_tokens"] = None
    result.settings |= _batch(keys, result, data_ranks)


def cosine_rates(keys: Keys, lr: float) -> Settings:
    """`WarmupCosineLR` gives its first and last rate as shares of `lr`, which may be the base config's."""
    if keys.get("scheduler.type", str) != "WarmupCosineLR":
        return {}
    first = keys.get("scheduler.params.warmup_min_ratio", float, 0.0)
    last = keys.get("scheduler.params.cos_min_ratio", float, 1e-4)
    shares = _stated({"optimizer.initial_lr": first, "optimizer.min_lr": last})
    return {key: float(f"{share * lr:.12g}") for key, share in shares.items()}


def _stated(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def _engine(keys: Keys, result: Translation) -> Settings:
    stage = keys.get("zero_optimization.stage", int)
    sharded = [
        keys.get(f"zero_optimization.{name}", int) or 0
        for name in ("mics_shard_size", "zero_hpz_partition_size")
    ]
    if sharded[1] > 1:
        result.remark(
            "zero_hpz_partition_size", "all state is sharded within that many ranks, which takes more memory"
        )
    has_wandb = keys.get("wandb.enabled", bool)
    return {
        "train.precision": _precision(keys, result),
        "optimizer.clip_norm": keys.get("gradient_clipping", float),
        "parallel.zero": None if stage is None else stage or 1,
        "parallel.zero_ranks": sharded[0] if sharded[0] > 0 else sharded[1] if sharded[1] > 1 else None,
        "parallel.offload": _offloads(keys, result) or None,
        "parallel.tensor": keys.get("tensor_parallel.autotp_size", int) or None,
        "monitor.tensorboard": keys.get("tensorboard.enabled", bool) or None,
        "monitor.wandb": keys.get("wandb.project", str, "deepspeed") if has_wandb else None,
    }


def _precision(keys: Keys, result: Translation) -> str | None:
    names = [f"{section}.enabled" for section in ("bf16", "bfloat16", "fp16", "amp", "torch_autocast")]
    switches = {name: keys.get(name, bool) for name in names}
    for name in (name for name in names[2:] if switches[name]):
        result.remark(name, FP16_NOTE)
    if any(switches.values()):
        return "bf16"
    return "fp32" if False in switches.values() and not any(map(keys.is_auto, names)) else None


def _offloads(keys: Keys, result: Translation) -> bool:
    found = False
    for part, old_names in (
        ("optimizer", ["cpu_offload"]),
        ("param", ["cpu_offload_param", "cpu_offload_params"]),
    ):
        device = keys.get(name := f"zero_optimization.offload_{part}.device", str) or "none"
        if device not in ("none", "cpu", "nvme"):
            raise UserError(f"{keys.source}: {name} must be none, cpu or nvme, not {shown(device)!r}")
        if device == "nvme":
            result.remark(name, "megadeep offloads to host memory, and not to NVMe")
        if sum(bool(keys.get(f"zero_optimization.{each}", bool)) for each in old_names) or device != "none":
            found = True
            if part == "param":
                result.remark(
                    name, "the master weights are offloaded, but those that the passes read are not"
                )
    return found


def _optimizer(keys: Keys, result: Translation) -> Settings:
    if "optimizer" not in keys:
        return {}
    kind = keys.get("optimizer.type", str, "AdamW")
    if kind is not None and kind.lower() not in ("adam", "adamw"):
        result.refuse(f"optimizer.type {shown(kind)}", "megadeep trains with AdamW")
    decay = keys.get("optimizer.params.weight_decay", float, 0.0)
    if keys.get("optimizer.params.adam_w_mode", bool) is False and str(kind).lower() == "adam" and decay != 0:
        result.refuse("optimizer.params.adam_w_mode", "the weight decay is decoupled from the gradient")
    if decay:
        result.remark(
            "optimizer.params.weight_decay", "it spares norms and biases, which DeepSpeed may decay"
        )
    if keys.get("optimizer.params.bias_correction", bool) is False:
        result.refuse("optimizer.params.bias_correction", "AdamW corrects its moments' bias")
    return {
        "optimizer.name": None if kind is None else "adamw",
        "optimizer.lr": keys.get("optimizer.params.lr", float, _DEFAULT_LR),
        "optimizer.betas": keys.get("optimizer.params.betas", list, [0.9, 0.999]),
        "optimizer.eps": keys.get("optimizer.params.eps", float, 1e-8),
        "optimizer.weight_decay": decay,
    }


def _scheduler(keys: Keys, result: Translation) -> Settings:
    if "scheduler" not in keys:
        if keys.get("optimizer.params.lr", float) is None:
            return {}
        result.remark(
            "scheduler", "there is none, so the rate is constant; your training code may have had its own"
        )
        return {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0, "optimizer.initial_lr": 0.0}
    if (kind := keys.get("scheduler.type", str, "")) not in _SCHEDULES:
        result.refuse(f"scheduler.type {shown(kind or '')}", "the schedule is that of megadeep's config")
        return {}
    warmup = keys.get("scheduler.params.warmup_num_steps", int, 1000)
    settings = {
        "optimizer.schedule": _SCHEDULES[kind],
        "optimizer.warmup_steps": None if warmup is None else max(2, warmup),
        "optimizer.warmup_shape": keys.get("scheduler.params.warmup_type", str, "log"),
    }
    if kind != "WarmupLR":
        steps = keys.get("scheduler.params.total_num_steps", int)
        settings |= {"train.steps": steps, "optimizer.decay_steps": steps}
    if kind == "WarmupCosineLR":
        settings |= cosine_rates(keys, 0.0)  # Until `lr` is known. The base config's may lie above it.
    else:
        least = keys.get(
            "scheduler.params.warmup_min_lr", float, 0.0, auto=0.0
        )  # as in Hugging Face's Trainer
        settings |= {"optimizer.initial_lr": least} | (
            {} if kind == "WarmupLR" else {"optimizer.min_lr": least}
        )
        peak = keys.get("scheduler.params.warmup_max_lr", float, None if kind == "WarmupLR" else _DEFAULT_LR)
        settings |= _stated({"optimizer.lr": peak})
    return settings


def _batch(keys: Keys, result: Translation, data_ranks: Callable[[], int | None]) -> Settings:
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    batch, micro_batch = keys.get(names[0], int), keys.get(names[1], int)
    if batch is None and micro_batch is None:
        return {}
    passes = keys.get(names[2], int, 1)
    for name, value in zip(names, (batch, micro_batch, passes), strict=True):
        if value is not None and value < 1:
            raise UserError(f"{keys.source}: {name} must be 1 or more, not {value}")
    if batch is None and passes is None:
        return {"train.micro_batch": micro_batch}
    if batch is None:
        if not (ranks := data_ranks()):
            raise UserError(
                f"{keys.source} gives the batch of one rank; give the number of ranks as --ranks N"
            )
        batch = micro_batch * passes * ranks
        result.remark(names[0], f"it is {micro_batch} × {passes} pass(es) × {ranks} data rank(s) = {batch}")
    elif micro_batch is None and passes and (ranks := data_ranks()) and not batch % (passes * ranks):
        micro_batch = batch // (passes * ranks)
    elif names[2] in keys and passes:
        result.ignore(names[2], "it follows from the batch, the micro-batch and the number of data ranks")
    # Without a micro-batch, megadeep derives one that divides this batch. The maths is the same.
    return {"train.global_batch": batch, "train.micro_batch": micro_batch}
