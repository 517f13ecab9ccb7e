"""One source of data as one array of tokens: mapped from a .bin file, or tokenised from text in memory."""

import os
from dataclasses import dataclass, field

import numpy as np
import xxhash

from megadeep.config.data import PYTHON_DOCS
from megadeep.data.batch import Tokens
from megadeep.data.dataset_files import DatasetFiles, is_dataset
from megadeep.data.indexed import IndexedDataset, token_type_for
from megadeep.data.inputs import InputFile, find_inputs
from megadeep.data.jobs import Documents
from megadeep.data.meta import read_meta
from megadeep.data.reading import DocumentReader, ReadOptions
from megadeep.data.scanning import probed_fingerprint
from megadeep.data.tokenizer import Tokenizer, TokenizerRecord
from megadeep.errors import UserError

MAX_TEXT_SIZE = 256 * 2**20
"""Bytes on disk, and tokens, of a source that is not prepared: every rank holds all of it in memory."""


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: Tokens
    fingerprint: str
    tokenizer: TokenizerRecord | None
    """None for a pair with no tokenizer on record."""
    files: dict[str, str]
    """The real path of each file that gave tokens, and a fingerprint of those tokens."""
    pair: IndexedDataset | None = None
    notes: list[str] = field(default_factory=list)
    """What was left out, for the log."""

    def read(self, start: int, stop: int, vocab_size: int) -> Tokens:
        """A copy of a range of tokens, none of them outside the vocabulary."""
        if self.pair:
            self.pair.expect_read(start, stop)
        # Copied before it is checked: numpy copies without the GIL, so a slow disk does not stall the step.
        ids = self.tokens[start:stop].copy()
        self.check_ids(start, stop, vocab_size)
        return ids

    def check_ids(self, start: int, stop: int, vocab_size: int) -> None:
        ids = self.tokens[start:stop]
        if int(ids.min()) >= 0 and int(ids.max()) < vocab_size:
            return
        place = int(((ids < 0) | (ids.astype(np.int64) >= vocab_size)).argmax())
        file = self.pair.files.bin if self.pair else self.name
        found = f"{file}: token {start + place:,} has id {ids[place]}"
        if ids[place] < 0:
            raise UserError(f"{found}, which is negative: the file is damaged or does not hold token ids")
        raise UserError(
            f"{found}, beyond the vocabulary of {vocab_size:,}; check data.tokenizer and model.vocab_size"
        )


def open_corpus(name: str, tokenizer: Tokenizer) -> Corpus:
    if name == PYTHON_DOCS:
        return _python_docs(tokenizer)
    return _mapped(DatasetFiles.named_by(name)) if is_dataset(name) else _from_text(name, tokenizer)


def _mapped(files: DatasetFiles) -> Corpus:
    dataset = IndexedDataset(files)
    meta = read_meta(dataset)
    probed = probed_fingerprint(dataset.tokens)
    return Corpus(
        name=files.prefix,
        tokens=dataset.tokens,
        fingerprint=meta.checksum if meta else probed,
        tokenizer=meta.tokenizer if meta else None,
        files={os.path.realpath(files.bin): probed},
        pair=dataset,
    )


def _python_docs(tokenizer: Tokenizer) -> Corpus:
    from pydoc_data.topics import topics

    texts = [topics[name] for name in sorted(topics)]
    tokens = Documents(texts).encode(tokenizer, _token_type(tokenizer)).tokens
    return Corpus(
        PYTHON_DOCS, tokens, _checksum(tokens), tokenizer.record, {PYTHON_DOCS: probed_fingerprint(tokens)}
    )


def _from_text(name: str, tokenizer: Tokenizer) -> Corpus:
    inputs = find_inputs([name])
    if inputs.size > MAX_TEXT_SIZE:
        raise _too_large(name)
    parts: list[Tokens] = []
    files = {}
    room, empty_documents = MAX_TEXT_SIZE, 0
    for file in inputs.files:
        tokens, empty = _tokenise(file, tokenizer, room, name)
        room -= len(tokens)
        empty_documents += empty
        if len(tokens):
            parts.append(tokens)
            files[os.path.realpath(file.path)] = probed_fingerprint(tokens)
    if not parts:
        raise UserError(f"{name} is empty: it holds no text")
    dropped = {"empty documents dropped": empty_documents, "files that are not text": len(inputs.left_out)}
    notes = [f"{what}: {count:,}" for what, count in dropped.items() if count]
    tokens = np.concatenate(parts)
    return Corpus(name, tokens, _checksum(tokens), tokenizer.record, files, notes=notes)


def _tokenise(file: InputFile, tokenizer: Tokenizer, room: int, source: str) -> tuple[Tokens, int]:
    """The file's tokens, and the number of its empty documents."""
    dtype = _token_type(tokenizer)
    parts: list[Tokens] = [np.zeros(0, dtype)]
    empty_documents = 0
    for job in DocumentReader(tokenizer, ReadOptions()).jobs([file]):
        if encoded := job.encode(tokenizer, dtype):
            parts.append(encoded.tokens)
            empty_documents += encoded.empty_documents
            room -= len(encoded.tokens)
            if room < 0:
                raise _too_large(source)
    return np.concatenate(parts), empty_documents


def _token_type(tokenizer: Tokenizer) -> np.dtype:
    if tokenizer.record.end_id is None:
        raise UserError(
            f"the tokenizer {tokenizer.record.name} names no end token to put after each document; "
            "tokenise the text with `megadeep prepare --end-token TOKEN`"
        )
    return token_type_for(tokenizer.record.vocab_size)


def _checksum(tokens: Tokens) -> str:
    return xxhash.xxh3_128_hexdigest(tokens.data)


def _too_large(name: str) -> UserError:
    return UserError(
        f"{name} is more than the {MAX_TEXT_SIZE // 2**20} MiB of text that can be read directly; "
        "tokenise it once with `megadeep prepare`"
    )
