"""What a .bin/.idx pair holds, and whether every byte of it is sound."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any

import numpy as np
import xxhash

from megadeep.data.batch import Tokens
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.indexed.meta import Meta, read_meta
from megadeep.data.indexed.reader import IndexedDataset
from megadeep.data.indexed.scanning import blocks
from megadeep.data.text.decoding import MAX_JSON_BYTES, read_text
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.errors import UserError

_SAMPLE_TOKENS = 128
_MOST_LENGTHS_FOR_MEDIAN = 2**20


@dataclass(frozen=True)
class Lengths:
    """Tokens per document, or per side of a pair."""

    min: int
    median: int
    """With more than a million documents, this is the median of evenly spaced ones."""
    mean: float
    max: int


@dataclass(frozen=True)
class Side:
    """The sources, or the targets, of sentence pairs."""

    lengths: Lengths
    sample_text: str | None


@dataclass(frozen=True)
class Summary:
    path: str
    documents: int
    sequences: int
    tokens: int
    dtype: str
    lengths: Lengths
    tokenizer: dict[str, Any] | None
    sample_ids: list[int]
    sample_text: str | None
    """None when no tokenizer is on record to decode it."""
    sides: dict[str, Side] | None
    """`source` and `target`, if each document is a sentence pair."""
    verified: bool
    largest_id: int | None
    """Known only when verified."""
    examples: bool = False
    """Each document is a fine-tuning example."""


def summarise(path: str, *, verify: bool) -> Summary:
    """Reads the whole index; with `verify`, every token too."""
    dataset = IndexedDataset(DatasetFiles.named_by(path))
    dataset.check_index(thorough=True)
    meta = read_meta(dataset)
    largest_id = _verify_tokens(dataset, meta) if verify else None
    tokenizer = _stored_tokenizer(dataset.files, meta) if meta else None
    first_length = int(next(dataset.document_lengths())[0])
    sample_ids = _ids(dataset.tokens[: min(first_length or _SAMPLE_TOKENS, _SAMPLE_TOKENS)], meta).tolist()
    return Summary(
        path=dataset.files.prefix,
        documents=dataset.documents,
        sequences=dataset.sequences,
        tokens=len(dataset.tokens),
        dtype=dataset.dtype.name,
        lengths=_lengths(dataset.document_lengths(), dataset.documents),
        tokenizer=meta.tokenizer.to_json() if meta else None,
        sample_ids=sample_ids,
        sample_text=tokenizer.decode(sample_ids) if tokenizer else None,
        sides=_sides(dataset, tokenizer) if meta and meta.sentence_pairs else None,
        verified=verify,
        largest_id=largest_id,
        examples=bool(meta and meta.examples),
    )


def _ids(stored: Tokens, meta: Meta | None) -> Tokens:
    return np.maximum(stored, ~stored) if meta and meta.examples else stored


def _sides(dataset: IndexedDataset, tokenizer: Tokenizer | None) -> dict[str, Side]:
    def side(first_sequence: int) -> Side:
        at = int(dataset.offsets[:2][first_sequence]) // dataset.dtype.itemsize
        sample = dataset.tokens[
            at : at + min(int(dataset.lengths[:2][first_sequence]), _SAMPLE_TOKENS)
        ].tolist()
        lengths = (
            dataset.lengths[start:stop][first_sequence::2] for start, stop in blocks(dataset.sequences)
        )
        return Side(
            _lengths(lengths, dataset.documents),
            tokenizer.decode(sample) if tokenizer else None,
        )

    return {"source": side(0), "target": side(1)}


def _lengths(in_blocks: Iterable[Tokens], count: int) -> Lengths:
    stride = 1 + count // _MOST_LENGTHS_FOR_MEDIAN
    extremes: list[int] = []
    spaced: list[int] = []
    total = 0
    for lengths in in_blocks:
        extremes += (int(lengths.min()), int(lengths.max()))
        spaced += lengths[::stride].tolist()
        total += int(lengths.sum())
    return Lengths(min(extremes), median_low(spaced), total / count, max(extremes))


def _verify_tokens(dataset: IndexedDataset, meta: Meta | None) -> int:
    """Returns the largest id."""
    digest = xxhash.xxh3_128()
    largest_id = 0
    for start, stop in blocks(len(dataset.tokens)):
        ids = _ids(stored := dataset.tokens[start:stop], meta)
        if ids.min() < 0:
            raise UserError(f"{dataset.files.bin}: token {start + ids.argmin():,} has a negative id")
        largest_id = max(largest_id, int(ids.max()))
        digest.update(stored.data)
    if meta and digest.hexdigest() != meta.checksum:
        raise UserError(
            f"{dataset.files.bin} is damaged: its checksum is not the one in {dataset.files.meta}"
        )
    return largest_id


def _stored_tokenizer(files: DatasetFiles, meta: Meta) -> Tokenizer | None:
    definition = read_text(files.tokenizer, MAX_JSON_BYTES) if os.path.exists(files.tokenizer) else None
    try:
        return restore_tokenizer(replace(meta.tokenizer, definition=definition))
    except UserError as error:
        raise UserError(f"{files.tokenizer}: {error}") from None
