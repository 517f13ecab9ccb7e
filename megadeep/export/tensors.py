"""Whole tensors in safetensors files, written with one tensor in memory at a time."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megadeep.checkpoint.files import safetensors_header, write_durably
from megadeep.checkpoint.manifest import TOKENIZER, stored_name
from megadeep.checkpoint.reader import Checkpoint
from megadeep.export.folder import new_folder
from megadeep.model.cuts import plan_stages
from megadeep.model.own.trust import require_trust
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Stage
from megadeep.parallel.shard import slots_of

MAX_FILE_BYTES = 5_000_000_000
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
Shapes = dict[str, tuple[int, ...]]


def export_safetensors(
    checkpoint: Checkpoint,
    out: Path,
    optimizer: bool,
    max_file_bytes: int = MAX_FILE_BYTES,
    dtype: torch.dtype = torch.float32,
    trust_code: bool = False,
) -> None:
    """Writes a checkpoint's whole tensors: the weights in `dtype`, and any optimizer state in fp32."""
    checkpoint.check_sizes()
    shape_of = _shapes(checkpoint, trust_code)

    def write(folder: Path, stem: str, kinds: slice, dtype: torch.dtype) -> None:
        sources = {
            stored_name(name, kind): (name, kind)
            for name, record in checkpoint.manifest.tensors.items()
            for kind in record.kinds[kinds]
        }
        shapes = {stored: shape_of[name] for stored, (name, _) in sources.items()}
        write_tensors(
            folder, stem, shapes, lambda name: checkpoint.whole_tensor(*sources[name]), max_file_bytes, dtype
        )

    with new_folder(out) as folder:
        write(folder, "model", slice(1), dtype)
        if optimizer:
            write(folder, "optimizer", slice(1, None), torch.float32)
        write_json(
            folder / "megadeep.json",
            description(checkpoint) | checkpoint.manifest.model_dump(include={"imported"}),
        )
        if (definition := checkpoint.tokenizer_definition()) is not None:
            write_durably(folder / TOKENIZER, [definition])


def _shapes(checkpoint: Checkpoint, trust_code: bool) -> Shapes:
    """A user's parameter is stored flat unless it has one or two dimensions. Its class knows its shape."""
    spec = checkpoint.manifest.spec
    shapes = {name: record.shape for name, record in checkpoint.manifest.tensors.items()}
    require_trust(spec.config.own_classes, trust_code, checkpoint.folder)
    if spec.config.own_classes:
        for slot in slots_of(Stage(spec, plan_stages(spec, 1), Runtime())):
            if len(slot.shape) not in (1, 2):
                checkpoint.record_of(slot.shards[0])
                shapes[slot.shards[0].name] = slot.shape
    return shapes


def description(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a reader needs besides the tensors to rebuild the model."""
    manifest, spec, name = (
        checkpoint.manifest,
        checkpoint.manifest.spec,
        checkpoint.manifest.tokenizer["name"],
    )
    return {
        **manifest.progress.model_dump(),
        "model": spec.config.model_dump(mode="json"),
        "constants": {depth.stack: spec.constants_of(depth)._asdict() for depth in spec.config.stacks},
        "norm_eps": spec.config.eps,
        "seq_len": spec.seq_len,
        "longest_context": spec.context,
        "vocabulary": asdict(spec.vocabulary),
        # An export is for others to see, and a tokenizer's name may be a path.
        "tokenizer": manifest.tokenizer | {"name": os.path.basename(name) if os.path.isabs(name) else name},
    }


def write_tensors(
    folder: Path,
    stem: str,
    shapes: Shapes,
    fetch: Callable[[str], Tensor],
    max_file_bytes: int,
    dtype: torch.dtype,
) -> None:
    """`STEM.safetensors`, or numbered files with an index as Hugging Face names them."""
    parts: list[Shapes] = [{}]
    sizes = {name: dtype.itemsize * math.prod(shape) for name, shape in shapes.items()}
    filled = 0
    for name, shape in shapes.items():
        if parts[-1] and filled + sizes[name] > max_file_bytes:
            parts.append({})
            filled = 0
        parts[-1][name] = shape
        filled += sizes[name]
    file_of: dict[str, str] = {}
    for number, part in enumerate(parts, start=1):
        file = (
            f"{stem}.safetensors"
            if len(parts) == 1
            else f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors"
        )
        contents = (fetch(name).to(dtype).flatten().view(torch.uint8).numpy().data for name in part)
        write_durably(folder / file, chain([safetensors_header(part, _DTYPE_NAMES[dtype])[0]], contents))
        file_of |= dict.fromkeys(part, file)
    if len(parts) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def write_json(path: Path, value: Any) -> None:
    write_durably(path, [json.dumps(value, indent=2).encode(), b"\n"])
