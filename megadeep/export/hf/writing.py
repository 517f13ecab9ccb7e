"""A checkpoint as a Hugging Face folder."""

from collections.abc import Callable
from pathlib import Path

import torch

from megadeep.checkpoint.host_memory import available_bytes
from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import RunError, UserError
from megadeep.export.folder import new_folder
from megadeep.export.hf.check import logit_error
from megadeep.export.hf.folding import recipes
from megadeep.export.hf.settings import generation_settings, model_settings
from megadeep.export.hf.tokenizer import tokenizer_files
from megadeep.export.tensors import MAX_FILE_BYTES, write_json, write_tensors
from megadeep.plan.exporting import hf_class, hf_obstacles
from megadeep.text import byte_size

_ALLOWED_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_CHECK_BYTES_PER_PARAMETER = 6


def export_hf(
    checkpoint: Checkpoint, out: Path, dtype: torch.dtype, check: bool, warn: Callable[[str], None]
) -> str:
    """Returns a line on what was written and checked."""
    spec = checkpoint.manifest.spec
    if obstacles := hf_obstacles(spec.config):
        raise UserError(
            f"no stock Hugging Face {spec.config.arch} has {' or '.join(obstacles)}; "
            "use --format safetensors, or megadeep.load in Python"
        )
    checkpoint.check_sizes()
    files, never_chosen = {"config.json": model_settings(spec, dtype)}, []
    if tokenizer := checkpoint.tokenizer():
        files |= tokenizer_files(tokenizer, spec, warn)
        never_chosen = spec.vocabulary.without_text(tokenizer.record.vocab_size)
    else:
        warn("the run's data came without a tokenizer, so the export has none")
    if spec.config.arch != "encoder":
        files["generation_config.json"] = generation_settings(spec, never_chosen)
    if not spec.config.attend_across_documents:
        warn("the exported model attends across end tokens, unlike this one; give it one document a row")
    tensors = recipes(checkpoint)
    with new_folder(out) as folder:
        for name, content in files.items():
            write_json(folder / name, content)
        shapes = {name: recipe.shape for name, recipe in tensors.items()}
        write_tensors(folder, "model", shapes, lambda name: tensors[name].make(), MAX_FILE_BYTES, dtype)
        checked = _check(checkpoint, folder, dtype) if check else "logits not checked"
    return f"{hf_class(spec.config)}; {checked}"


def _check(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> str:
    need, free = _CHECK_BYTES_PER_PARAMETER * checkpoint.manifest.parameters, available_bytes()
    if need > free:
        return f"logits not checked, as that needs {byte_size(need)} of memory and {byte_size(free)} is free"
    error = logit_error(checkpoint, folder)
    if not error <= _ALLOWED_ERROR[dtype]:
        advice = "try --dtype fp32, or " if dtype != torch.float32 else ""
        raise RunError(
            f"the exported logits are off by {error:.2g} of the largest, so nothing was written; "
            f"{advice}use --no-check to write it all the same"
        )
    return f"logits match the checkpoint's to {error:.1g} of the largest"
