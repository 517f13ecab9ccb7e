"""Turns flags into settings. The model, the data and the schedule have modules of their own."""

import math
import os
from collections.abc import Callable
from typing import Any

from megadeep.errors import UserError
from megadeep.migrate.megatron.data import translate_data
from megadeep.migrate.megatron.flags import Flags
from megadeep.migrate.megatron.model import translate_model
from megadeep.migrate.megatron.schedule import translate_schedule
from megadeep.migrate.megatron.table import NO_CHECKPOINTS, TRANSLATED
from megadeep.migrate.translation import FP16_NOTE, Translation
from megadeep.migrate.unknown import is_unknown, reasons, shown

_SHARDING = {"no_shard": 1, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_MOST_PROFILED = 100


def translate_flags(flags: Flags, program: str, ranks: int | None, result: Translation) -> None:
    for row in (row for rows in TRANSLATED.values() for row in rows if row.key):
        if (value := flags[row.names.split()[0]]) is not None:
            result.settings[row.key] = value

    def data_ranks(purpose: str) -> int:
        per_copy = math.prod(
            result.settings.get(f"parallel.{axis}", 1) for axis in ("tensor", "pipeline", "context")
        )
        if ranks is None:
            raise UserError(
                f"{purpose} depends on the number of ranks, which is not known; give it as --ranks N"
            )
        if not per_copy or ranks % per_copy:
            raise UserError(
                f"{purpose} depends on the {ranks} ranks, but one copy of the model needs {per_copy}"
            )
        return ranks // per_copy

    translate_model(flags, program, result)
    micro_batch = flags.required("--micro-batch-size")
    batch = flags["--global-batch-size"] or micro_batch * data_ranks("without --global-batch-size, the batch")
    translate_data(flags, batch, result)
    translate_schedule(flags, batch, result)
    result.settings |= _optimizer(flags, result) | _precision(flags, result) | _run(flags, result)
    result.settings |= _pipeline(flags, result.settings["model.layers"]) | _sharding(flags, data_ranks)


def _optimizer(flags: Flags, result: Translation) -> dict[str, Any]:
    if "muon" in flags["--optimizer"]:
        result.refuse(
            f"--optimizer {shown(flags['--optimizer'])}", "megadeep's Muon scales its updates in its own way"
        )
        name = "muon"
    else:
        name = flags.choice("--optimizer", {"adam": "adamw", "adamw": "adamw"}, "adamw")
    keys = {
        "optimizer.name": name,
        "optimizer.betas": [flags["--adam-beta1"], flags["--adam-beta2"]],
        "optimizer.depth_scaling": "none",
    }
    if (own := flags["--decoupled-lr"]) is not None and flags["--lr"]:
        scale, least = own / flags["--lr"], flags["--decoupled-min-lr"]
        names = ["embed.tokens.weight", *["head.weight"] * flags["--untie-embeddings-and-output-weights"]]
        names += ["*.positions.weight"] * (result.settings["model.positions"] == "learned")
        keys["optimizer.groups"] = [{"match": each, "lr_scale": scale} for each in names]
        if not math.isclose(ours := scale * flags["--min-lr"], flags["--min-lr"] if least is None else least):
            result.refuse("--decoupled-min-lr", f"all rates follow one curve, so this one ends at {ours:.3g}")
    return keys


def _precision(flags: Flags, result: Translation) -> dict[str, Any]:
    precision = "bf16" if flags["--bf16"] or flags["--fp16"] else "fp32"
    if flags["--fp16"]:
        result.remark("--fp16", FP16_NOTE)
    if flags["--fp8-format"]:
        precision = "fp8"
        result.remark("--fp8-format", "megadeep has one recipe, whose scales are a power of two for each row")
    keys: dict[str, Any] = {"train.precision": precision}
    if flags["--deterministic-mode"]:
        keys["train.deterministic"] = True
    if flags["--enable-cuda-graph"] or flags["--cuda-graph-impl"] != "none":
        keys["train.cuda_graphs"] = True
    return keys


def _pipeline(flags: Flags, layers: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"parallel.sequence": True} if flags["--sequence-parallel"] else {}
    per_rank, chunks = layers / max(1, flags["--pipeline-model-parallel-size"]), 1
    if flags["--pipeline-model-parallel-size"] > 1:
        # Rounded up, as Megatron-LM may count the embedding and the loss as layers.
        per_chunk = flags["--num-layers-per-virtual-pipeline-stage"]
        chunks = flags["--num-virtual-stages-per-pipeline-rank"] or math.ceil(
            per_rank / (per_chunk or layers or 1)
        )
        chunks = max(1, min(chunks, int(per_rank)))
    if chunks > 1:
        keys |= {"parallel.schedule": "interleaved", "parallel.chunks": chunks}
    granularity = flags["--recompute-granularity"]
    if granularity not in (None, "full", "selective"):
        raise UserError(f"--recompute-granularity must be full or selective, not {shown(granularity)!r}")
    if flags["--recompute-activations"] or granularity == "selective":
        keys["parallel.recompute"] = "selective"
    elif flags["--checkpoint-activations"] or granularity == "full":
        is_partial = flags["--recompute-method"] == "block"
        every = int(per_rank / chunks / max(1, flags["--recompute-num-layers"])) if is_partial else 1
        keys["parallel.recompute"] = every if every > 1 else "full"
    return keys


def _sharding(flags: Flags, data_ranks: Callable[[str], int]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if flags["--use-torch-fsdp2"]:
        keys["parallel.zero"] = 3
    elif flags["--use-megatron-fsdp"]:
        keys["parallel.zero"] = flags.choice("--data-parallel-sharding-strategy", _SHARDING, 1)
    elif (stage := flags["--zero-stage"]) is not None:
        keys["parallel.zero"] = max(1, stage)
    if (copies := flags[name := "--num-distributed-optimizer-instances"]) > 1:
        if (replicas := data_ranks(name) * (flags["--context-parallel-size"] or 1)) % copies:
            raise UserError(f"{name} {copies} must divide the {replicas} data and context ranks")
        keys["parallel.zero_ranks"] = replicas // copies
    return keys | ({"parallel.offload": True} if flags["--optimizer-cpu-offload"] else {})


def _run(flags: Flags, result: Translation) -> dict[str, Any]:
    keys: dict[str, Any] = {"monitor.on_spike": "ignore"}  # Megatron-LM never rolls back.
    for name, key in (("--save", "run.dir"), ("--wandb-project", "monitor.wandb")):
        if is_unknown(value := flags[name]):
            result.remark(name, f"it depends on {reasons(value)}, so {key} is not set")
        elif value:
            keys[key] = value
    if source := flags["--load"]:
        if os.path.normpath(source) == os.path.normpath(flags["--save"] or ""):
            result.ignore("--load", "a run resumes from run.dir, but only from megadeep's own checkpoints")
        else:
            result.refuse(f"--load {shown(source)}", NO_CHECKPOINTS)
    if kept := flags["--save-retain-interval"] or flags["--save-interval"]:
        keys["checkpoint.keep_every"] = kept
    if flags["--async-save"]:
        keys["checkpoint.mode"] = "background"
    if step := flags["--exit-interval"]:
        keys["train.stop_after"] = step
        result.remark("--exit-interval", f"the run stops at step {step}; raise train.stop_after to go on")
    if flags["--tensorboard-dir"]:
        keys["monitor.tensorboard"] = True
    if flags["--use-pytorch-profiler"]:
        steps = range(flags["--profile-step-start"] + 1, flags["--profile-step-end"] + 1)
        keys["train.profile"] = [*steps[:_MOST_PROFILED]]
    return keys
