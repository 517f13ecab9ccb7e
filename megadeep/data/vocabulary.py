"""A run's tokenizer, vocabulary size and special tokens, from its config and what its data records."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megadeep.data.corpus import Corpus
from megadeep.data.indexed.scanning import blocks, probes
from megadeep.data.sources import FEW_SHARDS
from megadeep.data.tokenizer.core import ByteTokenizer, Tokenizer, TokenizerRecord
from megadeep.errors import UserError
from megadeep.rules import Arch

MAX_SCANNED_BYTES = 512 * 2**20
"""Token files with no tokenizer on record are checked in full before training, up to this total size."""
MAX_INFERRED_VOCAB_SIZE = 2**22

_SPECIAL_TOKENS: dict[Arch, tuple[str, ...]] = {
    "decoder": (),
    "encoder": ("pad", "mask"),
    "encoder-decoder": ("pad",),
}


@dataclass(frozen=True)
class Vocabulary:
    size: int
    tokenizer: TokenizerRecord
    origin: str
    """Where the size came from, for the log."""
    special_ids: dict[str, int]
    """The ids of `pad` and `mask`, as far as the model's family uses them."""
    added: list[str]
    """The special tokens that the tokenizer lacks. They take the last ids."""

    @property
    def pad_id(self) -> int | None:
        return self.special_ids.get("pad")

    @property
    def mask_id(self) -> int | None:
        return self.special_ids.get("mask")

    @property
    def text_ids(self) -> int:
        """Every id in the data must be below this."""
        return self.size - len(self.added)

    def describe(self) -> str:
        special = [
            f"; {name} is id {token:,}{' (added)' if name in self.added else ''}"
            for name, token in self.special_ids.items()
        ]
        return f"tokenizer: {self.tokenizer.name}; {self.size:,} ids, from {self.origin}{''.join(special)}"


def choose_vocabulary(
    corpora: Sequence[Corpus], stated: Tokenizer, size: int | None, arch: Arch
) -> Vocabulary:
    """Chooses a new run's vocabulary, and checks the data's ids against it.

    `stated` is data.tokenizer. `size` is model.vocab_size, which includes any added special token.
    """
    recorded = [corpus.tokenizer for corpus in corpora if corpus.tokenizer is not None]
    for corpus in corpora:
        _check_same_tokenizer(corpus, stated.record)
    foreign = [corpus for corpus in corpora if corpus.tokenizer is None and not corpus.item_length]
    objects = [corpus for corpus in corpora if corpus.item_length]
    scan_whole = sum(len(each.tokens) * each.tokens.dtype.itemsize for each in foreign) <= MAX_SCANNED_BYTES
    # A dataset object cannot be searched for its largest id, so it holds bytes unless a size says otherwise.
    holds_bytes = objects and size in (None, stated.record.vocab_size)

    if not recorded and not holds_bytes and stated.record == ByteTokenizer.record:
        # `bytes` is the default, so it says nothing about the ids in another program's files.
        vocabulary = _without_tokenizer(foreign, scan_whole, size, _SPECIAL_TOKENS[arch])
    else:
        vocabulary = _of_tokenizer(stated, size, _SPECIAL_TOKENS[arch])

    try:
        for corpus in foreign[:: 1 if scan_whole else 1 + len(foreign) // FEW_SHARDS] + objects:
            whole = scan_whole and not corpus.item_length
            for start, stop in (blocks if whole else probes)(len(corpus.tokens)):
                corpus.read(start, stop, vocabulary.text_ids)
    except UserError as error:
        raise UserError(f"{error}{_room_for(vocabulary.added)}") from None
    return vocabulary


def trained_vocabulary(
    tokenizer: Tokenizer | None, size: int | None, arch: Arch, corpora: Sequence[Corpus] = ()
) -> Vocabulary:
    """Returns a trained model's vocabulary, and refuses `corpora` that were made with another tokenizer."""
    for corpus in (corpus for corpus in corpora if corpus.tokenizer is not None):
        assert corpus.tokenizer is not None
        if tokenizer is None and corpus.prepared is None:
            raise UserError(f"{corpus.name} is text, but the model's tokenizer is unknown; give .bin/.idx")
        if tokenizer is not None and corpus.tokenizer.fingerprint != tokenizer.record.fingerprint:
            raise UserError(
                f"{corpus.name} was prepared with the tokenizer {corpus.tokenizer.name}, "
                f"but the model was trained with {tokenizer.record.name}"
            )
    if tokenizer is None:
        return _without_tokenizer((), False, size, _SPECIAL_TOKENS[arch])
    return _of_tokenizer(tokenizer, size, _SPECIAL_TOKENS[arch])


def _of_tokenizer(tokenizer: Tokenizer, size: int | None, needed: Sequence[str]) -> Vocabulary:
    record, end_id = tokenizer.record, tokenizer.record.end_id
    offered = {"pad": tokenizer.pad_id, "mask": tokenizer.mask_id}
    own = {name: token for name in needed if (token := offered[name]) is not None and token != end_id}
    added = [name for name in needed if name not in own]
    least = record.vocab_size + len(added)
    if size is not None and size < least:
        raise UserError(
            f"model.vocab_size={size} is below the {least} ids of data.tokenizer={record.name}"
            f"{_room_for(added)}"
        )
    origin = "model.vocab_size" if size else "the tokenizer"
    return Vocabulary(size or least, record, origin, own | _last_ids(added, size or least), added)


def _without_tokenizer(
    corpora: Sequence[Corpus], scan_whole: bool, size: int | None, added: Sequence[str]
) -> Vocabulary:
    text_ids, origin = (size - len(added), "model.vocab_size") if size else _infer_size(corpora, scan_whole)
    size = text_ids + len(added)
    return Vocabulary(size, TokenizerRecord.unknown(text_ids), origin, _last_ids(added, size), list(added))


def _last_ids(names: Sequence[str], size: int) -> dict[str, int]:
    return {name: token for token, name in enumerate(names, size - len(names))}


def _room_for(added: Sequence[str]) -> str:
    return f" (model.vocab_size must also leave room to add {' and '.join(added)})" if added else ""


def _check_same_tokenizer(corpus: Corpus, stated: TokenizerRecord) -> None:
    if corpus.tokenizer is None or corpus.tokenizer.fingerprint == stated.fingerprint:
        return
    name = corpus.tokenizer.name
    copy = corpus.prepared.tokenizer if corpus.prepared else ""
    raise UserError(
        f"data.tokenizer={stated.name} is not the tokenizer that {corpus.name} was prepared with, {name}; "
        f"set data.tokenizer={copy if os.path.exists(copy) else name}"
    )


def _infer_size(corpora: Sequence[Corpus], scan_whole: bool) -> tuple[int, str]:
    if scan_whole:
        largest_id, name = max(
            (int(corpus.tokens[start:stop].max()), corpus.name)
            for corpus in corpora
            for start, stop in blocks(len(corpus.tokens))
        )
        if largest_id >= MAX_INFERRED_VOCAB_SIZE:
            raise UserError(
                f"{name} holds the id {largest_id:,}, which suggests a damaged file or the wrong type; "
                "if the vocabulary is that large, set model.vocab_size"
            )
        return max(largest_id, 0) + 1, "the largest id in the data"
    widest = max(corpora, key=lambda corpus: np.iinfo(corpus.tokens.dtype).max)
    if widest.tokens.dtype.itemsize > 2:
        raise UserError(
            f"{widest.name} has no tokenizer on record, and the data is too large to search for its largest "
            "id at every start; set data.tokenizer or model.vocab_size (`megadeep inspect --verify` finds it)"
        )
    origin = f"the range of {widest.tokens.dtype.name}; set model.vocab_size if the vocabulary is smaller"
    return np.iinfo(widest.tokens.dtype).max + 1, origin
