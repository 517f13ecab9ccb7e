"""The run folder of an imported model: its weights at step 0, and settings to fine-tune them with."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from megadeep.checkpoint.manifest import Manifest, Progress, RunRecord
from megadeep.config.data import BYTE_TOKENIZER, PYTHON_DOCS, PYTHON_DOCS_PAIRS
from megadeep.config.experts import FREE_EXPERT_KEYS
from megadeep.config.layout import Layout
from megadeep.config.loading import resolve_config
from megadeep.config.model import WINDOW_KEYS
from megadeep.config.whole import Config
from megadeep.convert.importing import tokenizer as tokenizers
from megadeep.convert.importing.description import Description, read_description
from megadeep.convert.importing.settings import Described, described
from megadeep.convert.importing.source import Source
from megadeep.convert.importing.tensors import FOLDED, Fetch, fetcher, restorable, table_name, unused_tensors
from megadeep.convert.run_folder import new_run, whole_tensors
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.data.vocabulary import trained_vocabulary
from megadeep.errors import UserError, blaming
from megadeep.export.folder import refuse_occupied
from megadeep.export.hf.carrying import carried_files
from megadeep.model.own.trust import require_trust
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.optim.scaling import Scaling
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard
from megadeep.version import __version__

_LONGEST_BY_DEFAULT = 4096  # with rotary positions
# What an export has folded into its weights or left out, and its description gives back.
_OF_TRAINING = ("dropout", "attend_across_documents", "embedding_gradient")
_OF_THE_RUN = ("residual", "alpha", "beta", "beta_placement", "norm_eps", *_OF_TRAINING)
_SETTABLE_IN_MODEL = (
    *_OF_TRAINING,
    "rope_base",
    "rope_scaling",
    *WINDOW_KEYS,
    *(f"experts.{key}" for key in FREE_EXPERT_KEYS),
)
_OF_A_MIXTURE = ("experts", "ffn_hidden", "ffn_ratio")


def import_model(
    name: str, out: Path, overrides: Sequence[str], trust_code: bool, warn: Callable[[str], None]
) -> Manifest:
    """Writes the new run folder `out`, which appears only when it is whole."""
    for key in (override.partition("=")[0] for override in overrides):
        section, _, own = key.partition(".")
        if key in ("run.dir", "data.tokenizer", "train.init_from", "train.branch_from") or (
            section == "model" and {own, own.split(".")[0]}.isdisjoint(_SETTABLE_IN_MODEL)
        ):
            raise UserError(f"import cannot set {key}, which follows from its arguments")
    refuse_occupied(out)
    source = Source(name)
    theirs = source.json("config.json")
    with blaming(name):
        ours = read_description(source)
        model_type = str(theirs.get("model_type", "megadeep" if ours else None))
        found = _of_our_own(ours, theirs) if ours and model_type == "megadeep" else described(theirs)
        config = _config(found, out, overrides, ours)
        _check_length(found, config)
    require_trust(config.model.own_classes, trust_code, name)
    if "auto_map" in theirs and model_type != "megadeep":
        warn(f"{name} names code of its own, which is not run: it is read as a stock {model_type}")
    for notice in found.notices:
        warn(notice)
    source.open_tensors()
    if config.model.tie_embeddings and not source.tie(table_name(model_type, config.model.arch)):
        found = found._replace(model=found.model | {"tie_embeddings": False})
    # An export whose settings were changed since is what they now say.
    exported = ours if ours and not ours.edited(theirs) else None
    if exported and model_type != "megadeep":
        wanted = exported.model.model_dump()
        restored = restorable(source, found.model, wanted) if model_type in FOLDED else {}
        keys = _OF_THE_RUN + _OF_A_MIXTURE * bool(exported.model.experts)
        found = found._replace(model=found.model | restored | {key: wanted[key] for key in keys})

    tokenizer = tokenizers.imported_tokenizer(
        source, ours.tokenizer if ours else None, found.vocab_size, warn
    )
    opened = restore_tokenizer(tokenizer)
    files = map(source.json, ("config.json", "generation_config.json", "tokenizer_config.json"))
    copy = str(out / tokenizers.FOLDER) if tokenizer.definition else BYTE_TOKENIZER
    config = _config(found, out, overrides, ours, copy)
    vocabulary = trained_vocabulary(opened, found.vocab_size, config.model.arch)
    spec = ModelSpec(config.model, VocabularySpec(vocabulary.size), config.data.seq_len)
    constants = {depth.stack: spec.constants_of(depth) for depth in config.model.stacks}
    constants |= exported.constants if exported else {}
    record = RunRecord(
        megadeep=__version__,
        config=config.sections(),
        phases=config.model_dump(mode="json")["phases"],
        layout=asdict(Layout()),
        vocabulary=VocabularySpec(vocabulary.size, tokenizer.end_id, vocabulary.pad_id),
        tokenizer=tokenizer.to_json(),
        data={},
        longest_context=found.positions,
        imported=carried_files(*files) if theirs or ours is None else ours.imported,
        constants=constants,
    )
    record = record.with_scaling(Scaling.new(record.spec, config.optimizer))
    fetch, definition = fetcher(source, model_type, record.spec), tokenizer.definition
    fields = Progress().model_dump() | record.model_dump(mode="json")
    with new_run(
        out,
        fields,
        None if definition is None else definition.encode(),
        whole_tensors(record.spec),
        lambda shards: [_state(shard, fetch, found, name) for shard in shards],
    ) as (run, checkpoint):
        if unused := unused_tensors(source, model_type, record.spec):
            warn(f"left out {len(unused):,} tensor(s) that its config has no place for, such as {unused[0]}")
        if opened and definition:
            tokenizers.write_tokenizer(opened, run.path)
        run.event("import", 0, source=name, model_type=model_type)
    return checkpoint.manifest


def _of_our_own(ours: Description, theirs: dict[str, Any]) -> Described:
    if edited := ours.edited(theirs):
        raise UserError(f"{edited[0]} in config.json has been changed since the export; set it back")
    return Described(
        ours.model.model_dump(), theirs.get("vocab_size", ours.vocabulary.size), ours.spec.context
    )


def _config(
    found: Described,
    out: Path,
    overrides: Sequence[str],
    ours: Description | None,
    tokenizer: str = BYTE_TOKENIZER,
) -> Config:
    model, is_rotary = found.model | {"vocab_size": found.vocab_size}, found.model.get("positions") == "rope"
    usual = _LONGEST_BY_DEFAULT if is_rotary else found.positions
    if model["heads"] and model.get("head_dim") == model["hidden"] / model["heads"]:
        model["head_dim"] = None
    settings = {
        "run": {"dir": str(out)},
        "model": model,
        "data": {
            "train": PYTHON_DOCS_PAIRS if model.get("encoder_layers") else PYTHON_DOCS,
            "tokenizer": tokenizer,
            "seq_len": min(found.positions, ours.seq_len if ours else usual),
        },
        "train": {"steps": 1000, "global_batch": 8, "micro_batch": 1, "freeze": list(found.freeze)},
        # Other programs train with one learning rate for all tensors.
        "optimizer": {"lr": 1e-4, "warmup_steps": 10, "depth_scaling": "derived" if ours else "none"},
    }
    return resolve_config(settings, overrides)


def _check_length(found: Described, config: Config) -> None:
    length = config.data.seq_len
    if config.model.positions == "learned" and length > found.positions:
        raise UserError(
            f"data.seq_len={length} is beyond its {found.positions} positions; train.init_from extends them"
        )


def _state(shard: Shard, fetch: Fetch, found: Described, name: str) -> OptimizerShard:
    has_none = shard.tensor.kind == "bias" and shard.tensor.role in found.absent_biases
    values = torch.zeros(shard.shape) if has_none else fetch(shard.tensor)
    if values.shape != shard.shape and (values.dim() in (1, 2) or values.numel() != len(shard.span)):
        raise UserError(
            f"{name} has {list(values.shape)} for {shard.name}, but its config gives {list(shard.shape)}"
        )
    zeros, weight = torch.zeros(len(shard.span)), (values.t() if shard.column_major else values).flatten()
    return OptimizerShard.before_training(shard, weight, zeros)
