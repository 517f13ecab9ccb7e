"""One shard of data as one array of tokens: read from a file, or tokenised from text in memory."""

import os
from dataclasses import dataclass, field

import numpy as np

from megadeep.data.batch import TokenArray, Tokens
from megadeep.data.content import Content, checksum
from megadeep.data.indexed.array import FileArray
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.indexed.meta import read_meta
from megadeep.data.indexed.raw import open_token_file
from megadeep.data.indexed.reader import LENGTH_TYPE, IndexedDataset
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.data.text.direct import DirectText
from megadeep.data.tokenizer.core import TokenizerRecord
from megadeep.errors import UserError


@dataclass(frozen=True)
class PairIndex:
    """Where each sentence pair lies. Its target follows its source, and each ends in the end token."""

    lengths: TokenArray
    """[pairs, 2]: the tokens in the source and in the target."""
    offsets: TokenArray
    """[2 × pairs]: where each side starts, in bytes, as an .idx file has them."""


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: TokenArray
    content: Content
    tokenizer: TokenizerRecord | None = None
    """None for ids with no tokenizer on record."""
    files: dict[str, str] = field(default_factory=dict)
    """The real path of each file that gave tokens, and a fingerprint of those tokens."""
    parts: tuple[Content, ...] = ()
    """The content of each of `files`, if there are several."""
    prepared: DatasetFiles | None = None
    pairs: PairIndex | None = None
    """None for running text."""
    notes: list[str] = field(default_factory=list)
    """What was left out, for the log."""
    origins: frozenset[str] = frozenset()
    """Fingerprints of the files that it was read or prepared from."""
    item_length: int = 0
    """The tokens in each item of a dataset object. 0 for any other corpus."""
    example_lengths: TokenArray | None = None
    """The tokens in each fine-tuning example. Those that do not count in the loss are stored as ~id."""
    is_templated: bool = False
    """Whether it was prepared from chats, with the templates of `tokenizer`."""
    is_generated: bool = False
    """Whether it consists of whole sequences that are made up as they are read."""

    @property
    def unit(self) -> str:
        if self.example_lengths is not None or self.is_generated:
            return "sequences"
        return "pairs" if self.pairs else "items" if self.item_length else "tokens"

    def read(self, start: int, stop: int, vocab_size: int) -> Tokens:
        """Reads a range of tokens, and refuses any id outside the vocabulary."""
        ids = self.tokens[start:stop]
        if int(ids.min()) >= 0 and int(ids.max()) < vocab_size:
            return ids
        place = int(((ids < 0) | (ids >= np.int64(vocab_size))).argmax())
        file = self.tokens.path if isinstance(self.tokens, FileArray) else self.name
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
        return int(self.pairs.offsets[2 * number : 2 * number + 1][0]) // self.tokens.dtype.itemsize

    def read_pair(self, number: int, vocab_size: int) -> tuple[Tokens, Tokens]:
        assert self.pairs and self.tokenizer
        start = self.pair_start(number)
        [(source_length, target_length)] = self.pairs.lengths[number : number + 1].tolist()
        stop = start + source_length + target_length
        if 0 <= start < start + source_length < stop <= len(self.tokens):
            ids = self.read(start, stop, vocab_size)
            if ids[source_length - 1] == ids[-1] == self.tokenizer.end_id:
                return ids[:source_length], ids[source_length:]
        raise UserError(f"{self.name} is damaged: pair {number:,} does not end where the index says")


def from_pair(files: DatasetFiles, *, check_index: bool) -> Corpus:
    dataset = IndexedDataset(files, check_index=check_index)
    tokens, meta = dataset.tokens, read_meta(dataset)
    if meta is None:
        return _without_record(files.prefix, tokens)
    tokens.fingerprint, pairs = meta.probed_fingerprint, None
    if meta.sentence_pairs:
        lengths = FileArray(files.idx, np.dtype((LENGTH_TYPE, 2)), meta.documents, dataset.lengths.offset)
        for table in (lengths, dataset.offsets):
            table.fingerprint = probed_fingerprint(table)
        pairs = PairIndex(lengths, dataset.offsets)
    if meta.examples:
        dataset.lengths.fingerprint = probed_fingerprint(dataset.lengths)
    return Corpus(
        name=files.prefix,
        tokens=tokens,
        content=Content.of(tokens, meta.checksum),
        tokenizer=meta.tokenizer,
        files={os.path.realpath(files.bin): meta.probed_fingerprint},
        prepared=files,
        pairs=pairs,
        origins=frozenset(meta.origins),
        example_lengths=dataset.lengths if meta.examples else None,
        is_templated=meta.examples and meta.chats,
    )


def from_token_file(path: str, dtype: str | None) -> Corpus:
    return _without_record(path, open_token_file(path, dtype))


def _without_record(name: str, tokens: FileArray) -> Corpus:
    tokens.fingerprint = probed = probed_fingerprint(tokens)
    return Corpus(name, tokens, Content.of(tokens, probed), files={os.path.realpath(tokens.path): probed})


def from_text(name: str, text: DirectText, tokenizer: TokenizerRecord, *, pairs: bool) -> Corpus:
    lengths = np.diff(text.ends, prepend=0)
    several = text.by_file.values() if len(text.by_file) > 1 else ()
    return Corpus(
        name=name,
        tokens=text.tokens,
        content=Content.of(text.tokens, checksum(text.tokens)),
        tokenizer=tokenizer,
        files={path: probed_fingerprint(tokens) for path, tokens in text.by_file.items()},
        parts=tuple(Content.of(tokens, checksum(tokens)) for tokens in several),
        pairs=PairIndex(lengths.reshape(-1, 2), (text.ends - lengths) * text.tokens.itemsize)
        if pairs
        else None,
        notes=text.notes,
        origins=text.origins,
        example_lengths=lengths if text.examples else None,
    )
