"""`megadeep.load`."""

import os
import warnings
from pathlib import Path

from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates, use_newest_whole
from megadeep.model.transformer import Transformer
from megadeep.parallel.world import World


def load(path: str | os.PathLike[str]) -> Transformer:
    """The unsplit fp32 model, in eval mode, of a checkpoint or of a run's newest whole checkpoint."""
    return use_newest_whole(candidates(Path(path)), model_of, warnings.warn, World())


def model_of(checkpoint: Checkpoint) -> Transformer:
    checkpoint.check_sizes()
    model = Transformer(checkpoint.manifest.spec, vet=checkpoint.record_of)
    checkpoint.read((shard, "weight", flat) for shard, flat in model.flat_weights())
    return model.eval()
