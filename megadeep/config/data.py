"""The `data` section: what to train on, what to hold out, and how text becomes tokens."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, SerializeAsAny, TypeAdapter

from megadeep.config.section import Number, Positive, Section, resolve_path

BYTE_TOKENIZER = "bytes"
BUILTIN_PREFIX = "builtin:"
PYTHON_DOCS = "builtin:python-docs"


def resolve_source(source: str) -> str:
    if not source.strip() or "\0" in source:
        raise ValueError(f"must be a path or {PYTHON_DOCS}")
    if not source.startswith(BUILTIN_PREFIX):
        return resolve_path(source)
    if source != PYTHON_DOCS:
        raise ValueError(f"the only built-in corpus is {PYTHON_DOCS}")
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


class Source(Section):
    path: Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(resolve_source)] = Field(
        description="Anything that `data.train` accepts as a single source."
    )
    weight: Annotated[Number, Field(gt=0)] | None = Field(
        default=None,
        description="This source's share of the sequences, relative to the other weights. "
        "Give every source a weight, or none to share by size.",
    )


_BLEND = TypeAdapter(tuple[Source, ...])


def _validate_train(value: Any) -> str | tuple[Source, ...]:
    if isinstance(value, str):
        return resolve_source(value)
    is_list = isinstance(value, list | tuple) and all(isinstance(item, str | dict | Source) for item in value)
    if not is_list or not value:
        raise ValueError(f"must be a path, {PYTHON_DOCS}, or a list of {{path, weight}}")
    blend = _BLEND.validate_python([{"path": item} if isinstance(item, str) else item for item in value])
    if len({source.weight is None for source in blend}) > 1:
        raise ValueError("give every source a weight, or none")
    return blend


def _validate_valid(value: Any) -> float | str:
    if isinstance(value, str):
        return resolve_source(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise ValueError("must be a path, or a share from 0 (hold nothing out) up to but not including 1")
    return float(value)


class DataConfig(Section):
    # Plain validators, because a union would report one error for each of its alternatives.
    train: SerializeAsAny[Annotated[str | tuple[Source, ...], PlainValidator(_validate_train)]] = Field(
        description="A text, JSONL or Parquet file, a folder or glob of them, a .bin/.idx prefix, "
        "`builtin:python-docs`, or a blend: `[{path, weight}, …]`."
    )
    valid: Annotated[float | str, PlainValidator(_validate_valid)] = Field(
        default=0.01,
        description="The share of each training source to hold out from its end (0: none), "
        "or the path of separate held-out data.",
    )
    valid_samples: Positive | None = Field(
        default=1024,
        description="At most this many held-out sequences per evaluation, always the same ones. null: all.",
    )
    tokenizer: Annotated[str, AfterValidator(resolve_tokenizer)] = Field(
        default=BYTE_TOKENIZER,
        description="`bytes` (ids 0-255, 256 end and start, 257 pad, 258 mask), a tokenizer.json, "
        "a vocab.json with its merges beside it, or a Hugging Face name or folder.",
    )
    seq_len: Positive = Field(description="Tokens per sequence.")

    @property
    def sources(self) -> tuple[Source, ...]:
        return (Source(path=self.train),) if isinstance(self.train, str) else self.train
