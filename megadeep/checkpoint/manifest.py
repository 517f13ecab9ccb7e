"""`manifest.json`: what a checkpoint holds, and where."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from megadeep.checkpoint.files import FLOAT_BYTES, checksum, named_failure
from megadeep.config.model import ModelConfig
from megadeep.errors import UserError
from megadeep.garbage import without_collections
from megadeep.model.spec import ModelSpec, VocabularySpec

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
FORMAT = "megadeep-checkpoint"
VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30
KINDS = ("weight", "exp_avg", "exp_avg_sq")

Count = Annotated[int, Field(ge=0)]
FileName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
]  # so it cannot leave the folder


class DamagedCheckpoint(UserError):
    @classmethod
    def at(cls, file: Path, problem: str) -> Self:
        return cls(f"damaged checkpoint: {file} {problem}")


def stored_name(name: str, kind: str) -> str:
    return name if kind == "weight" else f"{name}.{kind}"


class Piece(NamedTuple):
    """Elements `start` to `stop` of a tensor, with the byte offset of each of `KINDS` in `file`."""

    file: str
    start: Count
    stop: Count
    offsets: tuple[Count, Count, Count]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TensorRecord(_Record):
    shape: tuple[Annotated[int, Field(gt=0)], ...] = Field(min_length=1, max_length=2)
    order: Literal["rows", "columns"]
    pieces: list[Piece]  # ascending

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class FileRecord(_Record):
    size: Count
    checksums: list[str]


class Progress(_Record):
    step: Count = 0
    updates: Count = 0  # steps that changed the weights; Adam's bias correction counts these
    samples: Count = 0  # the data position
    tokens: Count = 0


class RunRecord(_Record):
    """What a checkpoint says about the run that wrote it."""

    megadeep: str
    config: dict[str, dict[str, Any]]
    layout: dict[str, int]
    vocabulary: VocabularySpec
    tokenizer: dict[str, Any]
    data: dict[str, Any]

    @property
    def spec(self) -> ModelSpec:
        model = ModelConfig.model_validate(self.config.get("model"))
        return ModelSpec(model, self.vocabulary, self.config["data"]["seq_len"])

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        seq_len = self.config.get("data", {}).get("seq_len")
        if not isinstance(seq_len, int) or min(seq_len, self.spec.vocabulary.size) < 1:
            raise ValueError("the sequence length and the vocabulary size must be positive")
        return self


class Manifest(Progress, RunRecord):
    monitor: dict[str, Any] = Field(default_factory=dict)
    block_bytes: int = Field(ge=1, le=1 << 26)
    files: dict[FileName, FileRecord]
    tensors: dict[str, TensorRecord]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        for name, file in self.files.items():
            if len(file.checksums) != -(-file.size // self.block_bytes):
                raise ValueError(f"{name} has the wrong number of checksums")
        for name, tensor in self.tensors.items():
            covered = 0
            for piece in tensor.pieces:
                if piece.start != covered or piece.stop <= piece.start:
                    raise ValueError(f"the pieces of {name} have a gap or an overlap")
                end = max(piece.offsets) + FLOAT_BYTES * (piece.stop - piece.start)
                if piece.file not in self.files or end > self.files[piece.file].size:
                    raise ValueError(f"a piece of {name} lies outside the checkpoint's files")
                covered = piece.stop
            if covered != tensor.numel:
                raise ValueError(f"the pieces of {name} do not cover it")
        if self.parameters * FLOAT_BYTES * len(KINDS) > sum(file.size for file in self.files.values()):
            raise ValueError("the tensors are larger than the files")
        return self

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.tensors.values())

    @property
    def progress(self) -> Progress:
        return Progress(**{name: getattr(self, name) for name in Progress.model_fields})


def _checksum_of(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def encode(content: dict[str, Any]) -> bytes:
    """The file's bytes for a manifest's fields."""
    content = {"format": FORMAT, "version": VERSION, **content}
    return json.dumps({**content, "checksum": _checksum_of(content)}, separators=(",", ":")).encode() + b"\n"


@without_collections()
def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with named_failure("read", path):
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
    if content.pop("checksum", None) != _checksum_of(content):
        raise DamagedCheckpoint.at(path, "does not match its checksum")
    try:
        return Manifest.model_validate({k: v for k, v in content.items() if k not in ("format", "version")})
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        raise DamagedCheckpoint.at(path, f"is not valid at {place!r}: {first['msg']}") from None
