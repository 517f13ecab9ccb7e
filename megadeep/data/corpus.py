"""One source of data as one array of tokens: mapped from a .bin file, or tokenised from text in memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import xxhash

from megadeep.config.data import PYTHON_DOCS, PYTHON_DOCS_PAIRS, AlignedFiles, Location
from megadeep.data.batch import NO_TOKENS, TokenArray, Tokens
from megadeep.data.indexed.files import DatasetFiles, is_dataset
from megadeep.data.indexed.meta import read_meta
from megadeep.data.indexed.reader import IndexedDataset, token_type_for
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.data.text import builtin
from megadeep.data.text.files import InputFiles, aligned_inputs, dataset_hint, find_inputs
from megadeep.data.text.jobs import Documents, Encoded, SentencePairs
from megadeep.data.text.reading import PAIR_KEYS, TEXT_KEYS, DocumentReader, ReadOptions, evident_keys
from megadeep.data.tokenizer.core import Tokenizer, TokenizerRecord
from megadeep.errors import UserError

MAX_TEXT_SIZE = 256 * 2**20
"""Bytes on disk, and tokens, of a source that is not prepared: every rank holds all of it in memory."""


@dataclass(frozen=True)
class PairIndex:
    """Where each sentence pair lies. Its target follows its source, and each ends in the end marker."""

    lengths: Tokens
    """[pairs, 2]: the tokens in the source and in the target."""
    offsets: Tokens
    """In bytes, as an .idx file has them."""


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: TokenArray
    fingerprint: str
    tokenizer: TokenizerRecord | None
    """None for a .bin/.idx pair with no tokenizer on record."""
    files: dict[str, str]
    """The real path of each file that gave tokens, and a fingerprint of those tokens."""
    dataset: IndexedDataset | None = None
    pairs: PairIndex | None = None
    """None for running text."""
    notes: list[str] = field(default_factory=list)
    """What was left out, for the log."""
    origins: frozenset[str] = frozenset()
    """Fingerprints of the files that it was read or prepared from."""
    item_length: int = 0
    """The tokens in each item of a dataset object. 0 for any other corpus."""

    @property
    def unit(self) -> str:
        return "pairs" if self.pairs else "items" if self.item_length else "tokens"

    def read(self, start: int, stop: int, vocab_size: int) -> Tokens:
        """A copy of a range of tokens, none of them outside the vocabulary."""
        if self.dataset:
            self.dataset.expect_read(start, stop)
        ids = self.tokens[start:stop].copy()
        if int(ids.min()) >= 0 and int(ids.max()) < vocab_size:
            return ids
        place = int(((ids < 0) | (ids.astype(np.int64) >= vocab_size)).argmax())
        file = self.dataset.files.bin if self.dataset else self.name
        found = f"{file}: token {start + place:,} has id {ids[place]}"
        if self.item_length:
            found = f"item {(start + place) // self.item_length:,} of {self.name} has id {ids[place]}"
        if ids[place] < 0:
            raise UserError(f"{found}, which is negative: the data is damaged or does not hold token ids")
        raise UserError(
            f"{found}, beyond the vocabulary of {vocab_size:,}; check data.tokenizer and model.vocab_size"
        )

    def pair_start(self, number: int) -> int:
        assert self.pairs
        return int(self.pairs.offsets[number]) // self.tokens.dtype.itemsize

    def read_pair(self, number: int, vocab_size: int) -> tuple[Tokens, Tokens]:
        assert self.pairs and self.tokenizer
        start = self.pair_start(number)
        source_length, target_length = self.pairs.lengths[number].tolist()
        stop = start + source_length + target_length
        if 0 <= start < start + source_length < stop <= len(self.tokens):
            ids = self.read(start, stop, vocab_size)
            if ids[source_length - 1] == ids[-1] == self.tokenizer.end_id:
                return ids[:source_length], ids[source_length:]
        raise UserError(f"{self.name} is damaged: pair {number:,} does not end where the index says")


def open_corpus(location: Location, tokenizer: Tokenizer, *, pairs: bool) -> Corpus:
    """`pairs`: whether the model takes sentence pairs or running text. The other kind is refused."""
    name = str(location)
    if isinstance(location, AlignedFiles):
        return _from_text(name, aligned_inputs(location.source, location.target), tokenizer, pairs)
    if name in (PYTHON_DOCS, PYTHON_DOCS_PAIRS):
        corpus = _builtin(name, tokenizer)
    elif is_dataset(name):
        corpus = _mapped(DatasetFiles.named_by(name))
    else:
        return _from_text(name, find_inputs([name]), tokenizer, pairs)
    if (corpus.pairs is not None) != pairs:
        raise _wrong_kind(name, pairs)
    return corpus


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
        dataset=dataset,
        pairs=PairIndex(dataset.lengths.reshape(-1, 2), dataset.offsets[::2])
        if meta and meta.sentence_pairs
        else None,
        origins=frozenset(meta.origins if meta else ()),
    )


def _builtin(name: str, tokenizer: Tokenizer) -> Corpus:
    pairs = name == PYTHON_DOCS_PAIRS
    job = SentencePairs(builtin.python_docs_pairs()) if pairs else Documents(builtin.python_docs())
    return _in_memory(name, {name: job.encode(tokenizer, _token_type(tokenizer))}, tokenizer, pairs, [])


def _from_text(name: str, inputs: InputFiles, tokenizer: Tokenizer, pairs: bool) -> Corpus:
    keys = PAIR_KEYS if pairs else TEXT_KEYS
    if hint := dataset_hint(inputs.left_out):  # Else a folder of shards would train on its README.
        raise UserError(f"{name} holds tokenised data beside text; choose the text with a glob, or{hint[1:]}")
    if evident_keys(inputs) not in (keys, None):
        raise _wrong_kind(name, pairs)
    if inputs.size > MAX_TEXT_SIZE:
        raise _too_large(name)
    by_file = {}
    room, empty = MAX_TEXT_SIZE, 0
    for part in [inputs] if inputs.aligned else [InputFiles([file], []) for file in inputs.files]:
        encoded = _joined(_tokenise(part, keys, tokenizer, room, name))
        room -= len(encoded.tokens)
        empty += encoded.empty_documents
        if len(encoded.tokens):
            by_file[" → ".join(os.path.realpath(file.path) for file in part.files)] = encoded
    if not by_file:
        raise UserError(f"{name} is empty: it holds no {'pair with text on both sides' if pairs else 'text'}")
    dropped = {
        "pairs dropped for an empty side" if pairs else "empty documents dropped": empty,
        "files that are not text": len(inputs.left_out),
    }
    notes = [f"{what}: {count:,}" for what, count in dropped.items() if count]
    return replace(_in_memory(name, by_file, tokenizer, pairs, notes), origins=inputs.origins)


def _tokenise(
    inputs: InputFiles, keys: tuple[str, ...], tokenizer: Tokenizer, room: int, name: str
) -> list[Encoded]:
    dtype, parts = _token_type(tokenizer), []
    for job in DocumentReader(tokenizer, ReadOptions(keys)).jobs(inputs):
        if encoded := job.encode(tokenizer, dtype):
            room -= len(encoded.tokens)
            if room < 0:
                raise _too_large(name)
            parts.append(encoded)
        else:
            parts.clear()  # The file's one document is withdrawn.
    return parts


def _joined(parts: Sequence[Encoded]) -> Encoded:
    if not parts:
        return Encoded(NO_TOKENS, NO_TOKENS)
    starts = accumulate((len(part.tokens) for part in parts), initial=0)
    return Encoded(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([part.ends + start for part, start in zip(parts, starts, strict=False)]),
        sum(part.empty_documents for part in parts),
    )


def _in_memory(
    name: str, by_file: dict[str, Encoded], tokenizer: Tokenizer, pairs: bool, notes: list[str]
) -> Corpus:
    whole = _joined(list(by_file.values()))
    files = {path: probed_fingerprint(encoded.tokens) for path, encoded in by_file.items()}
    index = None
    if pairs:
        lengths = np.diff(whole.ends, prepend=0)
        index = PairIndex(lengths.reshape(-1, 2), (whole.ends - lengths)[::2] * whole.tokens.itemsize)
    return Corpus(name, whole.tokens, _checksum(whole.tokens), tokenizer.record, files, None, index, notes)


def _token_type(tokenizer: Tokenizer) -> np.dtype:
    if tokenizer.record.end_id is None:
        raise UserError(
            f"the tokenizer {tokenizer.record.name} names no end token to put after each document; "
            "tokenise the text with `megadeep prepare --end-token TOKEN`"
        )
    return token_type_for(tokenizer.record.vocab_size)


def _checksum(tokens: Tokens) -> str:
    return xxhash.xxh3_128_hexdigest(tokens.data)


def _wrong_kind(name: str, pairs_wanted: bool) -> UserError:
    if not pairs_wanted:
        return UserError(f"{name} holds sentence pairs, which only model.arch=encoder-decoder trains on")
    return UserError(
        f"{name} holds running text, but model.arch=encoder-decoder trains on sentence pairs: "
        "JSONL or Parquet with `source` and `target`, aligned files as {source: FILE, target: FILE}, "
        "or what `megadeep prepare` makes of either"
    )


def _too_large(name: str) -> UserError:
    return UserError(
        f"{name} is more than the {MAX_TEXT_SIZE // 2**20} MiB of text that can be read directly; "
        "tokenise it once with `megadeep prepare`"
    )
