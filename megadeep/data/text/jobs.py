"""Documents or sentence pairs gathered into jobs of about equal size, and each job turned into tokens."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from megadeep.data.batch import NO_TOKENS, Tokens
from megadeep.data.text.decoding import MAX_RECORD_BYTES
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import UserError

JOB_CHARACTERS = 2**20
CONTEXT_CHARACTERS = 256
"""How many characters on each side of a position are assumed to affect its tokens."""

_JOB_DOCUMENTS = 4096

Encode = Callable[[Sequence[str]], list[Tokens]]


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    ends: Tokens
    """The position after each document, or side of a pair, that ends in `tokens`.

    The first document may have begun in an earlier job.
    """
    empty_documents: int = 0
    special_tokens: Counter[str] = field(default_factory=Counter)
    """How often each special token was spelt out in the text, and became its id."""


class Job(Protocol):
    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded: ...


@dataclass(frozen=True)
class WholeRecords:
    """Documents or sentence pairs. Each text ends in the end token; a record with an empty one is dropped."""

    records: list[tuple[str, ...]]

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        end_id, width = tokenizer.record.end_id, len(self.records[0])
        texts = [text for record in self.records if not any(map(str.isspace, record)) for text in record]
        encoded = tokenizer.encode(texts)
        sides = [without_end_tokens(ids, end_id) for ids in encoded]
        records = zip(*(sides[side::width] for side in range(width)), strict=True)
        kept = [ids for record in records if all(map(len, record)) for ids in record]
        if width == 1 and tokenizer.starts_documents:
            kept = list(map(tokenizer.with_start, kept))
        end = np.array([end_id], dtype)
        tokens = np.concatenate(
            [end[:0], *(part for ids in kept for part in (ids, end))], dtype=dtype, casting="unsafe"
        )
        ends = np.cumsum([len(ids) + 1 for ids in kept], dtype=np.int64)
        return Encoded(
            tokens, ends, len(self.records) - len(kept) // width, tokenizer.count_special(texts, encoded)
        )


@dataclass(frozen=True)
class DocumentPart:
    """A stretch of a long document. Its first `context_tokens` tokens repeat the end of the part before."""

    text: str
    context_tokens: int
    is_last: bool

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        ids = tokenizer.encode([self.text])[0][self.context_tokens :]
        special = tokenizer.count_special(
            [self.text[CONTEXT_CHARACTERS if self.context_tokens else 0 :]], [ids]
        )
        if not self.context_tokens and tokenizer.starts_documents:
            ids = tokenizer.with_start(ids)
        if not self.is_last:
            return Encoded(ids.astype(dtype), NO_TOKENS, 0, special)
        end_id = tokenizer.record.end_id
        tokens = np.append(without_end_tokens(ids, end_id), np.array([end_id])).astype(dtype)
        return Encoded(tokens, np.array([len(tokens)]), 0, special)


def gather(items: Iterable[tuple[str, ...] | Job]) -> Iterator[Job]:
    """Gathers runs of whole records into jobs, and passes other jobs on in their place."""
    records: list[tuple[str, ...]] = []
    characters = 0
    for item in items:
        if isinstance(item, tuple):
            records.append(item)
            characters += sum(map(len, item))
            if characters < JOB_CHARACTERS and len(records) < _JOB_DOCUMENTS:
                continue
        if records:
            yield WholeRecords(records)
            records, characters = [], 0
        if not isinstance(item, tuple):
            yield item
    if records:
        yield WholeRecords(records)


def in_parts(name: str, blocks: Iterable[str], encode: Encode) -> Iterator[tuple[str] | DocumentPart]:
    """A short document whole, or a long one in parts that give the tokens that it would give whole.

    Tokenizers look at neighbouring text, and some treat the start of a text specially. So a cut goes only
    where the text after it leaves the tokens before it alone, and the next part repeats some text as context.
    """
    uncut, context_tokens, has_cut = "", 0, False
    for block in blocks:
        if len(uncut) > MAX_RECORD_BYTES:
            raise UserError(f"{name}: no boundary between tokens in {MAX_RECORD_BYTES:,} characters")
        uncut += block
        if len(uncut) < JOB_CHARACTERS // 2:
            continue
        latest = len(uncut) - CONTEXT_CHARACTERS
        for cut in range(latest, latest - CONTEXT_CHARACTERS, -1):
            start = cut - CONTEXT_CHARACTERS
            context, with_rest = encode([uncut[start:cut], uncut[start:]])
            if np.array_equal(context, with_rest[: len(context)]):
                yield DocumentPart(uncut[:cut], context_tokens, is_last=False)
                uncut, context_tokens, has_cut = uncut[start:], len(context), True
                break
    yield DocumentPart(uncut, context_tokens, is_last=True) if has_cut else (uncut,)


def encode_in_parts(text: str, encode: Encode) -> Tokens:
    """Tokenises a long text in parts, because all at once would take a hundred times its size in memory."""
    if len(text) < JOB_CHARACTERS:
        return encode([text])[0]
    step = JOB_CHARACTERS // 4
    parts = in_parts("an example", (text[at : at + step] for at in range(0, len(text), step)), encode)
    texts = ((part[0], 0) if isinstance(part, tuple) else (part.text, part.context_tokens) for part in parts)
    return np.concatenate([encode([each])[0][context:].astype(np.int32) for each, context in texts])


def without_end_tokens(ids: Tokens, end_id: int | None) -> Tokens:
    """Strips trailing end tokens, which the text may have spelt out itself."""
    while len(ids) and ids.item(-1) == end_id:
        ids = ids[:-1]
    return ids
