"""Writes a checkpoint as a Hugging Face folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megadeep.checkpoint.files import write_durably
from megadeep.checkpoint.host_memory import available_bytes
from megadeep.checkpoint.manifest import Manifest
from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import RunError, UserError
from megadeep.export.folder import new_folder
from megadeep.export.hf.carrying import carried_config, carried_generation
from megadeep.export.hf.check import logit_error
from megadeep.export.hf.expert_check import unlike_part
from megadeep.export.hf.folding import folded, folds_embed_norm, is_lacking_in_qwen2, renamed
from megadeep.export.hf.settings import CODE, generation_settings, model_settings
from megadeep.export.hf.tokenizer import tokenizer_files
from megadeep.export.tensors import MAX_FILE_BYTES, description, write_json, write_tensors
from megadeep.plan.exporting import StockClass, hf_obstacles, nearest_class, stock_class
from megadeep.text import byte_size

_ALLOWED_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_CHECK_BYTES_PER_PARAMETER = 6


def export_hf(
    checkpoint: Checkpoint,
    out: Path,
    dtype: torch.dtype,
    check: bool,
    warn: Callable[[str], None],
    custom_code: bool = False,
) -> str:
    """Writes the folder `out`, and returns a line that says what was written and checked.

    `custom_code` allows our own modelling file, which is used only if no stock class fits exactly.
    """
    spec = checkpoint.manifest.spec
    if classes := spec.config.own_classes:
        raise UserError(
            f"a Hugging Face model cannot hold {' or '.join(classes)}; "
            "use --format safetensors, or megadeep.load in Python"
        )
    checkpoint.check_sizes()
    is_steered, qkv_biases = _is_steered(checkpoint), _has_qkv_biases(checkpoint)
    if (stock := stock_class(spec.config, is_steered, qkv_biases)) is None and not custom_code:
        raise _refusal(checkpoint.manifest, is_steered, qkv_biases)
    if custom_code and stock and folds_embed_norm(spec.config, stock.model_type):
        stock = None
    files = _json_files(checkpoint, stock, dtype, warn)
    settings = files["config.json"]
    if not spec.config.attend_across_documents:
        warn(
            "the exported model attends across end tokens, although this one was trained not to; "
            "give it one document in each sequence"
        )
    folds = stock is not None and spec.config.positions == "learned"
    tensors = folded(checkpoint) if folds else renamed(checkpoint, settings["model_type"])
    with new_folder(out) as folder:
        for name, content in files.items():
            write_json(folder / name, content)
        shapes = {name: recipe.shape for name, recipe in tensors.items()}
        write_tensors(folder, "model", shapes, lambda name: tensors[name].make(), MAX_FILE_BYTES, dtype)
        if stock is None:
            write_durably(folder / f"{CODE}.py", [Path(__file__).with_name(f"{CODE}.py").read_bytes()])
        if folds:
            checked = _check(checkpoint, folder, dtype) if check else "logits not checked"
        elif stock and spec.config.experts:
            checked = _check_experts(checkpoint, folder, dtype) if check else "experts not checked"
        else:
            checked = "the weights are only renamed" if stock else "load it with trust_remote_code=True"
    checked += ", and the embeddings normalised" * folds_embed_norm(spec.config, settings["model_type"])
    return f"{settings['architectures'][0]}; {checked}"


def _is_steered(checkpoint: Checkpoint) -> bool:
    """Whether a router has a balance bias. The config cannot say, as a resume may have changed `balance`."""
    biases = (each for each in checkpoint.manifest.spec.tensors() if each.role == "balance")
    return any(checkpoint.whole_tensor(each.name).any() for each in biases)


def _is_windowed_qwen2(saved: Manifest) -> bool:
    """Only an import can become a Qwen2, as `transformers` gives that class Qwen's tokenizer."""
    was_one = saved.imported is not None and saved.imported.config.get("model_type") == "qwen2"
    return was_one and saved.spec.config.bias and bool(saved.spec.config.windowed_layers)


def _has_qkv_biases(checkpoint: Checkpoint) -> bool:
    others = filter(is_lacking_in_qwen2, checkpoint.manifest.spec.tensors())
    return _is_windowed_qwen2(checkpoint.manifest) and not any(
        checkpoint.whole_tensor(each.name).any() for each in others
    )


def _refusal(saved: Manifest, is_steered: bool, qkv_biases: bool) -> UserError:
    config = saved.spec.config
    nearest, obstacles = (
        nearest_class(config, is_steered, qkv_biases),
        hf_obstacles(config, is_steered, qkv_biases),
    )
    message = (
        f"no stock Hugging Face class fits: the nearest, {nearest.name}, lacks "
        f"{' and '.join(obstacles)}. --custom-code exports it with a modelling file"
    )
    if _is_windowed_qwen2(saved) and not qkv_biases:
        message += ". It has learned biases that Qwen2 lacks; the import's train.freeze keeps those at zero"
    if is_steered and stock_class(config, is_steered=False):
        message += (
            ". Its routers have learned a balance bias; a model that trains with "
            "model.experts.balance=sequence from its first step has none"
        )
    return UserError(message)


def _json_files(
    checkpoint: Checkpoint, stock: StockClass | None, dtype: torch.dtype, warn: Callable[[str], None]
) -> dict[str, Any]:
    manifest, tokenizer = checkpoint.manifest, checkpoint.tokenizer()
    spec, imported, stop_ids = manifest.spec, manifest.imported, manifest.stop_ids(tokenizer)
    files, never_chosen, start = {}, [], {}
    if tokenizer is None:
        warn("the run's data came without a tokenizer, so the export has none")
    else:
        files = tokenizer_files(tokenizer, spec, warn, imported)
        never_chosen = spec.vocabulary.without_text(tokenizer.record.vocab_size)
        start = {} if tokenizer.record.start_id is None else {"bos_token_id": tokenizer.record.start_id}
    config, generation = model_settings(spec, stock, dtype), generation_settings(spec, never_chosen, stop_ids)
    config, generation = config | start, generation | start
    if imported:
        config, generation = (
            carried_config(config, imported, spec),
            carried_generation(imported, stop_ids, spec),
        )
    files["config.json"] = config | {"megadeep": description(checkpoint)}
    return files if spec.config.arch == "encoder" else files | {"generation_config.json": generation}


def _check(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> str:
    need, free = _CHECK_BYTES_PER_PARAMETER * checkpoint.manifest.parameters, available_bytes()
    if need > free:
        return f"logits not checked, as that needs {byte_size(need)} of memory and {byte_size(free)} is free"
    error = logit_error(checkpoint, folder)
    if not error <= _ALLOWED_ERROR[dtype]:
        advice = "try --dtype fp32, or " if dtype != torch.float32 else ""
        raise RunError(
            f"the exported logits are off by {error:.2g} of the largest logit, so nothing was written; "
            f"{advice}use --no-check to write it all the same"
        )
    return f"logits match the checkpoint's to {error:.1g} of the largest logit"


def _check_experts(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> str:
    if part := unlike_part(checkpoint, folder, dtype):
        raise RunError(
            f"the exported {part} differs from the checkpoint's, so nothing was written; "
            "use --no-check to write it all the same"
        )
    return "each router and each expert is checked"
