"""A checkpoint in a few JSON values."""

from typing import Any

from megadeep.checkpoint.reader import Checkpoint
from megadeep.model.cuts import idle_parameters


def summarise(checkpoint: Checkpoint, verify: bool) -> dict[str, Any]:
    checkpoint.check_sizes()
    if verify:
        checkpoint.verify()
    manifest, spec = checkpoint.manifest, checkpoint.manifest.spec
    return {
        "kind": "checkpoint",
        "path": str(checkpoint.folder),
        "format_version": manifest.version,
        **manifest.progress.model_dump(),
        "stacks": {
            depth.stack: {"layers": depth.layers, **spec.constants_of(depth)._asdict()}
            for depth in spec.config.stacks
        },
        "parameters": manifest.parameters,
        "active_parameters": manifest.parameters - idle_parameters(spec),
        "tensors": len(manifest.tensors),
        "vocab_size": manifest.vocabulary.size,
        "files": len(manifest.files),
        "bytes": sum(file.size for file in manifest.files.values()),
        "verified": verify,
        **manifest.model_dump(include={"megadeep", "run_id", "layout", "tokenizer", "config"}),
    }
