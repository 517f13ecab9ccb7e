"""`manifest.json`: what a checkpoint holds, and where."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from megadeep.checkpoint import upgrade
from megadeep.checkpoint.files import BLOCK_BYTES, FLOAT_BYTES, checksum, named_failure, write_durably
from megadeep.checkpoint.url import Location, read_or_empty
from megadeep.config.model import ModelConfig
from megadeep.config.optimizer import OptimizerConfig
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.description.tensors import TensorSpec
from megadeep.description.traced import Traces
from megadeep.errors import RunError, UserError
from megadeep.garbage import without_collections
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.multipliers import Multipliers
from megadeep.optim.scaling import Scaling
from megadeep.optim.traits import BUILT_IN, OptimizerTraits
from megadeep.rules import Constants, StackName
from megadeep.version import __version__

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
FORMAT = "megadeep-checkpoint"
VERSION = 3
MAX_MANIFEST_BYTES = 1 << 30

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")  # as pydantic names it

Count = Annotated[int, Field(ge=0)]
StateName = Annotated[str, Field(pattern=r"^\w+$")]
FileName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
]  # so it cannot leave the folder


class DamagedCheckpoint(UserError):
    """A checkpoint's bytes are not those that were written."""

    @classmethod
    def at(cls, file: Location, problem: str) -> Self:
        return cls(f"damaged checkpoint: {file} {problem}")


@contextmanager
def reading(file: Location) -> Iterator[None]:
    """Names what goes wrong with a checkpoint's file. A live run may prune the whole folder meanwhile."""
    with named_failure("read", file):
        try:
            yield
        except (DamagedCheckpoint, OSError) as error:
            if isinstance(file, Path) and not os.path.lexists(file.parent):
                raise RunError(
                    f"{file.parent} was removed while it was being read, probably pruned by its run; "
                    "try again, or copy the checkpoint first"
                ) from None
            if isinstance(error, OSError) and not file.is_file():
                raise DamagedCheckpoint.at(file, "is missing") from None
            raise


def stored_name(name: str, kind: str) -> str:
    return name if kind == "weight" else f"{name}.{kind}"


class Piece(NamedTuple):
    """Elements `start` to `stop` of a tensor, with the byte offset of each of its `kinds` in `file`."""

    file: str
    start: Count
    stop: Count
    offsets: tuple[Count, ...]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TensorRecord(_Record):
    shape: tuple[Annotated[int, Field(gt=0)], ...] = Field(min_length=1, max_length=2)
    order: Literal["rows", "columns"]
    pieces: list[Piece]  # ascending
    optimizer: str | None = "adamw"  # None: only the weight is stored, as of a frozen tensor
    state: tuple[StateName, ...] = ()  # of a user's optimizer

    @property
    def kinds(self) -> tuple[str, ...]:
        """What is stored of it, in the order of a piece's offsets."""
        built_in = BUILT_IN.get(self.optimizer or "")
        return "weight", *(built_in.state if built_in else self.state)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def described(self, name: str) -> TensorSpec:
        """Returns a `TensorSpec` with only what is needed to read and write this tensor."""
        return TensorSpec(name, self.shape, split="columns" if self.order == "columns" else None)


class FileRecord(_Record):
    size: Count
    checksums: list[str]


class Progress(_Record):
    """How far a run has come."""

    step: Count = 0
    updates: Count = 0  # steps that changed the weights; Adam's bias correction counts these
    samples: Count = 0  # the data position
    tokens: Count = 0  # that counted in the loss
    tokens_read: Count = 0  # sequences × their length, which `train.tokens` and `after_tokens` go by
    tokens_in_warmup: Count = 0  # those read by the last step of the warm-up
    steps_given_up: Count = 0  # trained, and then undone by a rollback
    samples_given_up: Count = 0  # passed over after a rollback

    @property
    def given_up(self) -> dict[str, int]:
        return self.model_dump(include={"steps_given_up", "samples_given_up"})


class Override(_Record):
    """A `key=value` of the command line, with how far the run had come when it first got that value."""

    typed: Any
    step: Count
    tokens_read: Count


class History(_Record):
    """The settings that a run has been given so far. A later start compares its own with them."""

    given: dict[str, Any] = Field(default_factory=dict)  # the latest start's config, with all its phases
    overrides: dict[str, Override] = Field(default_factory=dict)
    defaults: dict[str, Any] = Field(default_factory=dict)  # what keys that nobody set came to at first
    origin: list[str] = Field(default_factory=list)  # each way in which the starting weights were named


class Imported(_Record):
    """The JSON files of the Hugging Face model that the weights came from, for an export to carry on."""

    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer_config: dict[str, Any]


class RunRecord(_Record):
    """What a checkpoint says about the run that wrote it."""

    megadeep: str
    config: dict[str, dict[str, Any]]
    phases: list[dict[str, Any]] = Field(default_factory=list)  # those after the one that `config` is of
    layout: dict[str, int]
    vocabulary: VocabularySpec
    tokenizer: dict[str, Any]
    data: dict[str, Any]
    longest_context: Count = 0  # before this phase, or in the imported model
    imported: Imported | None = None
    # What the run derived from its depth, so that a later version's formulas cannot change it.
    constants: dict[StackName, Constants]
    traces: Traces = Traces()  # of the user's classes
    own_optimizer: OptimizerTraits | None = None  # of the user's class in `optimizer.name`
    # By tensor: the run's updates before its state began, as when it was frozen until then. Absent: none.
    missed_updates: dict[str, Count] = Field(default_factory=dict)
    lr_multipliers: dict[str, float] = Field(default_factory=dict)
    eps_multipliers: dict[str, float] = Field(default_factory=dict)
    decay_multipliers: dict[str, float] = Field(default_factory=dict)

    @property
    def scaling(self) -> Scaling:
        """The multipliers that the run trains with."""
        eps, decay = self.eps_multipliers, self.decay_multipliers
        groups = {
            group: Multipliers(lr, eps.get(group, 1.0), decay.get(group, 1.0))
            for group, lr in self.lr_multipliers.items()
        }
        return Scaling(
            self.spec, OptimizerConfig.model_validate(self.config["optimizer"]), groups, self.traits
        )

    @property
    def traits(self) -> OptimizerTraits:
        """The traits of the run's optimizer, such as the names of its state."""
        return self.own_optimizer or BUILT_IN[self.config["optimizer"]["name"]]

    def stop_ids(self, tokenizer: Tokenizer | None) -> list[int]:
        """The tokens that end generation: an imported model's, the end of a text, and the end of a turn."""
        listed = self.imported.generation_config.get("eos_token_id") if self.imported else None
        ids = [*listed] if isinstance(listed, list) else [listed]
        ids += [self.vocabulary.end_id, tokenizer and tokenizer.turn_end_id()]
        return list(dict.fromkeys(token for token in ids if type(token) is int))

    def with_scaling(self, scaling: Scaling) -> Self:
        tables = {
            f"{kind}_multipliers": {group: getattr(each, kind) for group, each in scaling.groups.items()}
            for kind in Multipliers._fields
        }
        own = scaling.traits if scaling.optimizer.has_own_class else None
        return self.model_copy(update={**tables, "own_optimizer": own})

    @property
    def spec(self) -> ModelSpec:
        model = ModelConfig.model_validate(self.config.get("model"))
        seq_len, freeze = self.config["data"]["seq_len"], tuple(self.config["train"]["freeze"])
        return ModelSpec(
            model, self.vocabulary, seq_len, self.constants, self.longest_context, self.traces, freeze
        )

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        seq_len = self.config.get("data", {}).get("seq_len")
        if not isinstance(seq_len, int) or min(seq_len, self.vocabulary.size) < 1:
            raise ValueError("the sequence length and the vocabulary size must be positive")
        if self.constants.keys() != {depth.stack for depth in self.spec.config.stacks}:
            raise ValueError("the constants are not those of the model's stacks")
        model, traces = self.spec.config, self.traces
        if (model.own_branches.keys(), model.has_own_rule) != (traces.branches.keys(), bool(traces.rule)):
            raise ValueError("the traces are not those of the model's own classes")
        return self


class Manifest(Progress, RunRecord):
    """All that a checkpoint holds besides the tensors' values."""

    version: int = VERSION
    run_id: str
    checkpoint_id: str  # names this state of the run; a step that is trained again gets another
    history: History = History()
    milestones: list[Count] = Field(default_factory=list)  # the steps that are never pruned
    skipped: list[tuple[Count, Count]] = Field(default_factory=list)  # samples that rollbacks gave up
    callbacks: dict[str, dict[str, Any]] = Field(default_factory=dict)  # their state, by name
    block_bytes: int = Field(ge=1, le=1 << 26)
    files: dict[FileName, FileRecord]
    tensors: dict[str, TensorRecord]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if (self.config["optimizer"]["name"] in BUILT_IN) != (self.own_optimizer is None):
            raise ValueError("own_optimizer does not describe optimizer.name")
        for name, file in self.files.items():
            if len(file.checksums) != -(-file.size // self.block_bytes):
                raise ValueError(f"{name} has the wrong number of checksums")
        for name, tensor in self.tensors.items():
            covered = 0
            for piece in tensor.pieces:
                if piece.start != covered or piece.stop <= piece.start:
                    raise ValueError(f"the pieces of {name} have a gap or an overlap")
                if len(piece.offsets) != len(tensor.kinds):
                    raise ValueError(f"a piece of {name} does not place the state of {tensor.optimizer}")
                end = max(piece.offsets) + FLOAT_BYTES * (piece.stop - piece.start)
                if piece.file not in self.files or end > self.files[piece.file].size:
                    raise ValueError(f"a piece of {name} lies outside the checkpoint's files")
                covered = piece.stop
            if covered != tensor.numel:
                raise ValueError(f"the pieces of {name} do not cover it")
        stored = sum(tensor.numel * len(tensor.kinds) for tensor in self.tensors.values())
        if stored * FLOAT_BYTES > sum(file.size for file in self.files.values()):
            raise ValueError("the tensors are larger than the files")
        return self

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.tensors.values())

    def missed_updates_in(self, spec: ModelSpec) -> dict[str, int]:
        """Returns how many updates each tensor's optimizer state has missed, for a run that resumes here.

        Only tensors that train under `spec` count. One with no stored state has missed all updates so far.
        """
        stateless = {name: self.updates for name, tensor in self.tensors.items() if tensor.optimizer is None}
        if not self.updates or not (missed := self.missed_updates | stateless):
            return {}
        return {
            each.name: missed[each.name] for each in spec.tensors() if each.trains and each.name in missed
        }

    @property
    def tokens_before_last_step(self) -> int:
        """What `tokens_read` was one step earlier."""
        return self.tokens_read - int(self.config["train"]["global_batch"]) * self.spec.seq_len

    @property
    def progress(self) -> Progress:
        return Progress(**{name: getattr(self, name) for name in Progress.model_fields})


class Inventory(_Record):
    """The run that a checkpoint belongs to, and the files that make it up."""

    run_id: str
    checkpoint_id: str
    checksum: str  # of its manifest
    files: dict[FileName, Count]  # their sizes, the manifest's included


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def inventory(folder: Location) -> Inventory | None:
    """Reads a checkpoint's ids and file sizes, far more quickly than `read_manifest`.

    Returns None if the folder has no manifest that holds them.
    """
    try:
        content = json.loads(raw := (folder / MANIFEST).read_bytes())
        run_id, checkpoint_id = upgrade.ids_of(content)
        files = {name: file["size"] for name, file in content["files"].items()} | {MANIFEST: len(raw)}
        return Inventory(
            run_id=run_id, checkpoint_id=checkpoint_id, checksum=content["checksum"], files=files
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _checksum_of(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode(content: dict[str, Any]) -> bytes:
    """The file's bytes for a manifest's fields."""
    content = {"format": FORMAT, "version": VERSION, **content}
    return json.dumps({**content, "checksum": _checksum_of(content)}, separators=(",", ":")).encode() + b"\n"


def write_manifest(
    folder: Path,
    fields: dict[str, Any],
    files: dict[str, dict[str, Any]],
    tensors: dict[str, dict[str, Any]],
    tokenizer_definition: bytes | None,
) -> None:
    """Completes a folder whose rank `files` are written, with the tokenizer and then the manifest."""
    if tokenizer_definition is not None:
        size, checksums = write_durably(folder / TOKENIZER, [tokenizer_definition])
        files = files | {TOKENIZER: {"size": size, "checksums": checksums}}
    content = fields | {"block_bytes": BLOCK_BYTES, "files": files, "tensors": tensors}
    Manifest.model_validate(content)  # What cannot be read back must not replace what can.
    write_durably(folder / MANIFEST, [encode(content)])


@without_collections()
def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    with reading(path):
        if not path.is_file():
            raise DamagedCheckpoint.at(path, "is missing")
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise DamagedCheckpoint.at(path, "is larger than 1 GiB, the limit for a manifest")
        raw = path.read_bytes()
    try:
        content = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint.at(path, f"is not valid JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DamagedCheckpoint.at(path, "is not a megadeep manifest")
    # Before the checksum, which a newer format may compute in another way.
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise UserError(
            f"{path} has format version {version}, which is newer than this megadeep reads ({VERSION}); "
            "upgrade megadeep, or move that checkpoint away if it is only damaged"
        )
    if (stored := content.pop("checksum", None)) != _checksum_of(content):
        raise DamagedCheckpoint.at(path, "does not match its checksum")
    del content["format"]
    try:
        ModelConfig.model_validate(content["config"]["model"])
    except ValidationError as error:
        raise _from_another_version(path, content, "model.", error.errors()[0]) from None
    except (KeyError, TypeError):
        raise DamagedCheckpoint.at(path, "has no model settings") from None
    try:
        content = upgrade.manifest(content, stored, partial(_beside, folder))
    except (KeyError, TypeError) as error:
        raise DamagedCheckpoint.at(path, f"is not valid at {error}") from None
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        if unknown := [found for found in error.errors() if found["type"] in _UNKNOWN_KEY]:
            raise _from_another_version(path, content, "", unknown[0]) from None
        first = error.errors()[0]
        raise DamagedCheckpoint.at(path, f"is not valid at {_place(first)!r}: {first['msg']}") from None


def _beside(checkpoint: Location, name: str) -> bytes:
    """A file of the run folder or mirror that holds the checkpoint, if one does."""
    is_held = checkpoint.absolute().parent.name == "checkpoints"
    return read_or_empty(checkpoint.absolute().parent.parent, name) if is_held else b""


def _place(error: Mapping[str, Any]) -> str:
    return ".".join(str(part) for part in error["loc"])


def _from_another_version(
    path: Location, content: dict[str, Any], section: str, error: Mapping[str, Any]
) -> UserError:
    """Returns the error for a manifest that is intact, but that this version does not accept.

    Its checksum is right, so the checkpoint must not be set aside as damaged.
    """
    problem = "is unknown here" if error["type"] in _UNKNOWN_KEY else f"is not accepted here: {error['msg']}"
    return UserError(
        f"{path} is whole, but its {section}{_place(error)} {problem}. It was written by megadeep "
        f"{content.get('megadeep')}, and this is {__version__}; use the version that wrote it, or a newer one"
    )
