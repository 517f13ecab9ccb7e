"""The `data` section: what to train on, what to validate on, and how text becomes tokens."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, SerializeAsAny, TypeAdapter, model_validator

from megadeep.config.section import Decay, Number, Positive, Section, Text, UserPath, as_spelt, resolve_path

BYTE_TOKENIZER = "bytes"
BUILTIN_PREFIX = "builtin:"
PYTHON_DOCS = "builtin:python-docs"
PYTHON_DOCS_PAIRS = "builtin:python-docs-pairs"
HOPS = "builtin:hops"


def resolve_source(source: str) -> str:
    if not source.strip() or "\0" in source:
        raise ValueError(f"must be a path or {PYTHON_DOCS}")
    if not source.startswith(BUILTIN_PREFIX):
        return resolve_path(source)
    if source not in (PYTHON_DOCS, PYTHON_DOCS_PAIRS, HOPS):
        raise ValueError(f"the built-in corpora are {PYTHON_DOCS}, {PYTHON_DOCS_PAIRS} and {HOPS}")
    return source


def resolve_tokenizer(tokenizer: str) -> str:
    """A path made absolute; `bytes` and Hugging Face names, which are never absolute, as they are."""
    if not tokenizer.strip() or "\0" in tokenizer:
        raise ValueError(f"must be {BYTE_TOKENIZER}, a path or a Hugging Face name")
    if tokenizer == BYTE_TOKENIZER:
        return tokenizer
    is_path = (
        tokenizer.startswith(("/", ".", "~"))
        or tokenizer.lower().endswith((".json", "/"))
        or tokenizer.count("/") > 1
        or os.path.exists(tokenizer)
    )
    return resolve_path(tokenizer) if is_path else tokenizer


class AlignedFiles(Section):
    source: UserPath = Field(description="A text file with one sentence on each line.")
    target: UserPath = Field(description="Their translations, line for line.")

    def __str__(self) -> str:
        return f"{self.source} → {self.target}"


Location = str | AlignedFiles


def _validate_location(value: Any) -> Location:
    value = as_spelt(value)
    if isinstance(value, dict) and value.keys() != AlignedFiles.model_fields.keys():
        raise ValueError("aligned files are given as {source: FILE, target: FILE}, and a blend as a list")
    if isinstance(value, dict | AlignedFiles):
        return AlignedFiles.model_validate(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("must be a path, or {source: FILE, target: FILE}")
    return resolve_source(str(value))


AnyLocation = SerializeAsAny[Annotated[Location, PlainValidator(_validate_location)]]


class Source(Section):
    path: AnyLocation = Field(description="Anything that `data.train` accepts as a single source.")
    weight: Annotated[Number, Field(gt=0)] | None = Field(
        default=None,
        description="This source's share of the sequences, relative to the other weights. "
        "Give every source a weight, or none to share by size.",
    )

    @model_validator(mode="before")
    @classmethod
    def _gather_aligned_files(cls, keys: Any) -> Any:
        """`{source, target, weight}` is short for `{path: {source, target}, weight}`."""
        if not isinstance(keys, dict) or "path" in keys or not keys.keys() & AlignedFiles.model_fields.keys():
            return keys
        files = {key: value for key, value in keys.items() if key != "weight"}
        return {"path": files, "weight": keys.get("weight")}


_BLEND = TypeAdapter(tuple[Source, ...])


def _validate_train(value: Any) -> Location | tuple[Source, ...]:
    value = as_spelt(value)
    if isinstance(value, str | dict | AlignedFiles):
        return _validate_location(value)
    is_list = isinstance(value, list | tuple) and all(isinstance(item, str | dict | Source) for item in value)
    if not is_list or not value:
        raise ValueError(f"must be a path, {PYTHON_DOCS}, or a list of {{path, weight}}")
    blend = _BLEND.validate_python([{"path": item} if isinstance(item, str) else item for item in value])
    if len({source.weight is None for source in blend}) > 1:
        raise ValueError("give every source a weight, or none")
    return blend


class NamedSets(Section):
    sets: dict[Annotated[Text, Field(min_length=1)], AnyLocation] = Field(
        min_length=1, description="Separate validation data, by name."
    )
    share: Decay = Field(0.0, description="The share to set aside of each training source as well.")


def _validate_valid(value: Any) -> float | Location | NamedSets:
    if isinstance(value, NamedSets) or (isinstance(value, dict) and "source" not in value):
        return NamedSets.model_validate(value)
    if isinstance(value, str | dict | AlignedFiles):
        return _validate_location(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise ValueError("must be a path, or a share from 0 (no validation) up to but not including 1")
    return float(value)


class DataConfig(Section):
    # Plain validators, because a union would report one error for each of its alternatives.
    train: SerializeAsAny[Annotated[Location | tuple[Source, ...], PlainValidator(_validate_train)]] = Field(
        description="What to train on: a text, JSONL or Parquet file, a .bin/.idx prefix, a file of token "
        "ids, a folder or glob of any one kind of these, two aligned text files as `{source, target}`, "
        "`builtin:python-docs`, `builtin:python-docs-pairs`, the task [`builtin:hops`](hops.md), or a "
        "blend: `[{path, weight}, …]`."
    )
    valid: SerializeAsAny[Annotated[float | Location | NamedSets, PlainValidator(_validate_valid)]] = Field(
        default=0.01,
        description="The validation data. A number is the share to set aside at the end of each training "
        "source or shard, and 0 sets none aside. A path names separate data. Several named sets are given as "
        "`{sets: {NAME: PATH, …}, share}`.",
    )
    valid_samples: Positive | None = Field(
        default=1024,
        description="At most this many validation sequences per evaluation, always the same ones. null: all.",
    )
    tokenizer: Annotated[str, AfterValidator(resolve_tokenizer)] = Field(
        default=BYTE_TOKENIZER,
        description="`bytes`, a tokenizer.json, a vocab.json with its merges beside it, or a Hugging Face "
        "name or folder. Under `bytes`, ids 0-255 are the bytes, 256 starts and ends a document, 257 is "
        "padding and 258 is the mask.",
    )
    chat_template: UserPath | None = Field(
        default=None,
        description="A Jinja file that renders [chats](fine-tuning.md). null: the tokenizer's own template.",
    )
    seq_len: Positive = Field(description="Tokens per sequence; for pairs, the most on either side.")
    mask_rate: Annotated[Number, Field(gt=0, le=1)] = Field(
        default=0.15,
        description="The share of tokens that an encoder must predict. Of those, 80% are masked, "
        "10% replaced at random and 10% left as they are.",
    )
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = Field(
        default=None,
        description="The type of the ids in token files that have no header or index, such as nanoGPT's "
        ".bin, OLMo's .npy and datatrove's .ds. null: such files are refused.",
    )
    key: Text = Field(
        default="text",
        description="The JSON key or Parquet column that holds a document, in files that have not been "
        "through `megadeep prepare`. Dots reach nested fields.",
    )
    pair_keys: tuple[Text, Text] = Field(
        default=("source", "target"),
        description="The JSON keys or Parquet columns that hold the two sides of a sentence pair, in files "
        "that have not been through `megadeep prepare`. Dots reach nested fields.",
    )
    format: Literal["text", "jsonl", "parquet"] | None = Field(
        default=None,
        description="The format of all files that have not been through `megadeep prepare`. null: each "
        "file's name decides.",
    )
    encoding: Text | None = Field(
        default=None,
        description="The encoding of text files that have no byte-order mark, such as cp1252. null: UTF-8.",
    )
    special_tokens: Literal["ids", "text"] = Field(
        default="ids",
        description="How raw text that spells out a special token, such as HTML's `</s>`, is tokenised: as "
        "that token's id (`ids`), or as ordinary text (`text`). The log counts those that became ids.",
    )

    @model_validator(mode="after")
    def _check_hops(self) -> Self:
        """The task has ids of its own, so it shares a run with no other data and no tokenizer."""
        if not self.is_hops:
            if HOPS in self.valid_sets.values():
                raise ValueError(f"data.valid cannot name {HOPS}; a run that trains on it validates on it")
        elif len(self.sources) > 1:
            raise ValueError(f"{HOPS} has ids of its own, so data.train cannot blend it with other data")
        elif self.valid_sets:
            raise ValueError(
                f"{HOPS} validates on sequences of its own, so data.valid cannot name other data"
            )
        elif self.tokenizer != BYTE_TOKENIZER or self.chat_template:
            key = "chat_template" if self.chat_template else "tokenizer"
            raise ValueError(f"{HOPS} has ids of its own and no text, so it takes no data.{key}")
        return self

    @property
    def is_hops(self) -> bool:
        return any(source.path == HOPS for source in self.sources)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.train if isinstance(self.train, tuple) else (Source(path=self.train),)

    @property
    def valid_share(self) -> float:
        if isinstance(self.valid, NamedSets):
            return self.valid.share
        return self.valid if isinstance(self.valid, float) else 0.0

    @property
    def valid_sets(self) -> dict[str, Location]:
        """The separate validation data, by name. A lone path has the empty name."""
        if isinstance(self.valid, NamedSets):
            return self.valid.sets
        return {} if isinstance(self.valid, float) else {"": self.valid}
