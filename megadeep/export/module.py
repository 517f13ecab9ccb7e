"""`megadeep.load` and `megadeep.save`: between a checkpoint and an ordinary module."""

import os
import warnings
from pathlib import Path

import torch

from megadeep.checkpoint.identity import new_id
from megadeep.checkpoint.manifest import Progress, RunRecord, write_manifest
from megadeep.checkpoint.rank_file import RankFile
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates, use_newest_whole
from megadeep.export.folder import new_folder
from megadeep.model.own.trust import require_trust
from megadeep.model.transformer import Transformer
from megadeep.ops.compat import torch_defaults
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard, slots_of
from megadeep.version import __version__
from megadeep.world import World


class LoadedTransformer(Transformer):
    """A checkpoint's model, which remembers what `save` must write besides its weights."""

    def __init__(self, checkpoint: Checkpoint, trust_code: bool = False) -> None:
        manifest = checkpoint.manifest
        require_trust(manifest.spec.config.own_classes, trust_code, checkpoint.folder)
        checkpoint.check_sizes()

        def vet(shards: list[Shard]) -> None:
            checkpoint.check_own_layers(shards)
            for shard in shards:
                checkpoint.record_of(shard)

        super().__init__(manifest.spec, vet)
        checkpoint.read((shard, "weight", flat) for shard, flat in self.flat_weights())
        self.run_record = manifest.model_dump(mode="json", include=set(RunRecord.model_fields))
        self.defaults = manifest.history.defaults
        self.tokenizer_definition = checkpoint.tokenizer_definition()
        self.loaded_parameters = manifest.parameters
        self.eval()


@torch_defaults()
def load(path: str | os.PathLike[str], trust_code: bool = False) -> LoadedTransformer:
    """Loads a checkpoint as an ordinary `torch.nn.Module`: the whole model, in fp32 and in eval mode.

    `path` is a checkpoint, or a run folder, whose newest complete checkpoint is used. `model(tokens)` returns
    logits of the shape [batch, length, vocabulary]. An encoder-decoder is called as `model(source, target)`.

    If the checkpoint names your own attention, feed-forward or residual rule, pass `trust_code=True`, because
    importing those classes runs their code.
    """
    paths = candidates(path)
    return use_newest_whole(paths, lambda found: LoadedTransformer(found, trust_code), warnings.warn, World())


@torch_defaults()
def save(model: LoadedTransformer, out: str | os.PathLike[str]) -> Path:
    """Saves a model from `megadeep.load` as a checkpoint in the new folder `out`, and returns its path.

    The checkpoint is at step 0, with Adam's moments at zero. Name it in `train.init_from` to train from it.
    """
    if not isinstance(model, LoadedTransformer):
        raise TypeError(f"megadeep.save takes a model from megadeep.load, not {type(model).__name__}")
    _refuse_other_parameters(model)
    weights = list(model.flat_weights())
    zeros = torch.zeros(max(len(flat) for _, flat in weights))
    shards = [OptimizerShard.before_training(shard, flat.float(), zeros) for shard, flat in weights]
    file, out = RankFile(0, shards), Path(out).expanduser().absolute()
    with new_folder(out) as folder:
        files, tensors = file.write(folder, file.live)
        fields = Progress().model_dump() | model.run_record | {"megadeep": __version__}
        fields |= {"run_id": new_id(), "checkpoint_id": new_id(), "history": {"defaults": model.defaults}}
        fields |= {"missed_updates": {}}
        write_manifest(folder, fields, files, tensors, model.tokenizer_definition)
    return out


def _refuse_other_parameters(model: LoadedTransformer) -> None:
    """Refuses parameters that the config does not describe, as a checkpoint would silently drop them."""
    slots = slots_of(model)
    shapes = {id(getattr(slot.module, slot.attribute)): slot.shape for slot in slots}
    for name, parameter in model.named_parameters():
        if parameter.numel() and shapes.get(id(parameter)) != parameter.shape:
            raise ValueError(
                f"{name} has been added or reshaped, and the model's config does not describe it"
            )
    if sum(len(shard.span) for slot in slots for shard in slot.shards) != model.loaded_parameters:
        raise ValueError("a part of the model has been removed, but its config still describes it")
