"""Which tokenizer and vocabulary size a run has, given its config and what its data records."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from megadeep.data.corpus import Corpus
from megadeep.data.scanning import blocks, probes
from megadeep.data.tokenizer import ByteTokenizer, TokenizerRecord
from megadeep.errors import UserError

MAX_SCANNED_BYTES = 512 * 2**20
"""Up to this much of pairs with no tokenizer on record is read whole before training."""
MAX_INFERRED_VOCAB_SIZE = 2**22


@dataclass(frozen=True)
class Vocabulary:
    size: int
    tokenizer: TokenizerRecord
    origin: str
    """Where the size came from, for the log."""


def choose_vocabulary(corpora: Sequence[Corpus], stated: TokenizerRecord, size: int | None) -> Vocabulary:
    """`stated` is data.tokenizer and `size` is model.vocab_size."""
    recorded = [corpus.tokenizer for corpus in corpora if corpus.tokenizer is not None]
    for corpus in corpora:
        _check_same_tokenizer(corpus, stated)
    foreign = [corpus for corpus in corpora if corpus.tokenizer is None]
    scan_whole = sum(corpus.tokens.nbytes for corpus in foreign) <= MAX_SCANNED_BYTES

    if not recorded and stated == ByteTokenizer.record:
        # `bytes` is the default, so it says nothing about the ids in another program's files.
        size, origin = (size, "model.vocab_size") if size else _infer_size(foreign, scan_whole)
        vocabulary = Vocabulary(size, TokenizerRecord.unknown(size), origin)
    elif size is not None and size < stated.vocab_size:
        raise UserError(
            f"model.vocab_size={size} is below the {stated.vocab_size} ids of data.tokenizer={stated.name}"
        )
    else:
        # `prepare --end-token` may have chosen another end token than the tokenizer's own.
        tokenizer = replace(stated, end_id=recorded[0].end_id) if recorded else stated
        origin = "model.vocab_size" if size else "the tokenizer"
        vocabulary = Vocabulary(size or stated.vocab_size, tokenizer, origin)

    for corpus in foreign:
        for start, stop in (blocks if scan_whole else probes)(len(corpus.tokens)):
            corpus.check_ids(start, stop, vocabulary.size)
    return vocabulary


def _check_same_tokenizer(corpus: Corpus, stated: TokenizerRecord) -> None:
    if corpus.tokenizer is None or corpus.tokenizer.fingerprint == stated.fingerprint:
        return
    name = corpus.tokenizer.name
    copy = corpus.pair.files.tokenizer if corpus.pair else ""
    raise UserError(
        f"data.tokenizer={stated.name} is not the tokenizer that {corpus.name} was prepared with, {name}; "
        f"set data.tokenizer={copy if os.path.exists(copy) else name}"
    )


def _infer_size(corpora: Sequence[Corpus], scan_whole: bool) -> tuple[int, str]:
    if scan_whole:
        largest_id, name = max((int(corpus.tokens.max()), corpus.name) for corpus in corpora)
        if largest_id >= MAX_INFERRED_VOCAB_SIZE:
            raise UserError(
                f"{name} holds the id {largest_id:,}, which suggests a damaged file; "
                "if the vocabulary is that large, set model.vocab_size"
            )
        return max(largest_id, 0) + 1, "the largest id in the data"
    widest = max(corpora, key=lambda corpus: np.iinfo(corpus.tokens.dtype).max)
    if widest.tokens.itemsize > 2:
        raise UserError(
            f"{widest.name} has no tokenizer on record, and the data is too large to search for its largest "
            "id at every start; set data.tokenizer or model.vocab_size (`megadeep inspect --verify` finds it)"
        )
    origin = f"the range of {widest.tokens.dtype.name}; set model.vocab_size if the vocabulary is smaller"
    return np.iinfo(widest.tokens.dtype).max + 1, origin
