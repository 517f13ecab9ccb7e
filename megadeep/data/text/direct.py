"""A source that is not prepared, tokenised in memory for training."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from megadeep.config.data import PYTHON_DOCS, PYTHON_DOCS_PAIRS, AlignedFiles
from megadeep.data.batch import Tokens
from megadeep.data.text import builtin
from megadeep.data.text.files import InputFiles, aligned_inputs, dataset_hint, find_inputs
from megadeep.data.text.jobs import Job, WholeRecords
from megadeep.data.text.reading import (
    PAIR_KEYS,
    TEXT_KEYS,
    DocumentReader,
    ReadOptions,
    evident_keys,
    holds_examples,
    special_tokens_note,
)
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import UserError

MAX_TEXT_SIZE = 256 * 2**20
"""The most bytes, and the most tokens, in a source that is not prepared. Every rank holds it in memory."""


@dataclass(frozen=True)
class DirectText:
    tokens: Tokens
    """[tokens]: all the files, in order."""
    ends: Tokens
    """[documents], or [2 × pairs]: the position in `tokens` after each document or side of a pair."""
    by_file: dict[str, Tokens]
    """The real path of each file that gave tokens, and its stretch of `tokens`."""
    notes: list[str]
    """What was left out or deserves a look, for the log."""
    origins: frozenset[str]
    """A fingerprint of each file, as `prepare` records them."""
    examples: bool
    """Each document is a fine-tuning example."""


def read_direct(source: str | AlignedFiles, tokenizer: Tokenizer, options: ReadOptions) -> DirectText:
    """The tokens that `prepare` would give for a file, folder, glob, aligned files or built-in corpus.

    `options.keys` says whether documents or sentence pairs are wanted; the other kind is refused.
    """
    name = str(source)
    if tokenizer.record.end_id is None:
        raise UserError(
            f"the tokenizer {tokenizer.record.name} names no end token to put after each document; "
            "tokenise the text with `megadeep prepare --end-token TOKEN`"
        )
    reader = DocumentReader(tokenizer, options)
    if name in (PYTHON_DOCS, PYTHON_DOCS_PAIRS):
        if (name == PYTHON_DOCS_PAIRS) != options.pairs:
            raise wrong_kind(name, options.pairs)
        job = WholeRecords(builtin.python_docs_pairs() if options.pairs else [*zip(builtin.python_docs())])
        inputs = InputFiles([], [])
        jobs: dict[str, Iterable[Job]] = {name: [job]}
    else:
        inputs = _inputs(source, options)
        if options.keys == TEXT_KEYS and holds_examples(inputs, options.encoding, options.has_own_template):
            reader = DocumentReader(tokenizer, options := replace(options, examples=True))
        groups = [inputs] if inputs.aligned else [InputFiles([file], []) for file in inputs.files]
        jobs = {
            " → ".join(os.path.realpath(file.path) for file in group.files): reader.jobs(group)
            for group in groups
        }
    parts, ends, stretches, length, empty, special = [], [], {}, 0, 0, Counter[str]()
    for path in jobs:
        start = length
        for encoded in (job.encode(reader.tokenizer, reader.dtype) for job in jobs[path]):
            parts.append(encoded.tokens)
            ends.append(encoded.ends + length)
            empty, special = empty + encoded.empty_documents, special + encoded.special_tokens
            if (length := length + len(encoded.tokens)) > MAX_TEXT_SIZE:
                raise _too_large(name)
        if length > start:
            stretches[path] = slice(start, length)
    if not length:
        raise UserError(
            f"{name} is empty: it holds no {'pair with text on both sides' if options.pairs else 'text'}"
        )

    dropped = {options.dropped: empty, "files that are not text": len(inputs.left_out)}
    notes = [f"{what}: {count:,}" for what, count in dropped.items() if count]
    notes += reader.remarks
    notes += [special_tokens_note(special)] if special else []
    tokens = np.concatenate(parts)
    by_file = {path: tokens[stretch] for path, stretch in stretches.items()}
    return DirectText(tokens, np.concatenate(ends), by_file, notes, inputs.origins, options.examples)


def wrong_kind(name: str, pairs_wanted: bool) -> UserError:
    if not pairs_wanted:
        return UserError(f"{name} holds sentence pairs, which only model.arch=encoder-decoder trains on")
    return UserError(
        f"{name} holds running text, but model.arch=encoder-decoder trains on sentence pairs: "
        "JSONL or Parquet with `source` and `target`, aligned files as {source: FILE, target: FILE}, "
        "or what `megadeep prepare` makes of either"
    )


def _inputs(source: str | AlignedFiles, options: ReadOptions) -> InputFiles:
    if isinstance(source, AlignedFiles):
        inputs = aligned_inputs(source.source, source.target)
    else:
        inputs = find_inputs([source], options.format, options.encoding)
    if hint := dataset_hint(inputs.left_out):  # Else a folder of shards would train on its README.
        raise UserError(
            f"{source} holds tokenised data beside text; choose the text with a glob, or{hint[1:]}"
        )
    if inputs.aligned or options.keys in (TEXT_KEYS, PAIR_KEYS):
        evident = evident_keys(inputs, options.encoding)
        if evident is not None and len(evident) != len(options.keys):
            raise wrong_kind(str(source), options.pairs)
    if inputs.size > MAX_TEXT_SIZE:
        raise _too_large(str(source))
    return inputs


def _too_large(name: str) -> UserError:
    return UserError(
        f"{name} is more than the {MAX_TEXT_SIZE // 2**20} MiB of text that can be read directly; "
        "tokenise it once with `megadeep prepare`"
    )
