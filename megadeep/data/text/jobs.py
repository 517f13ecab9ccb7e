"""Documents or sentence pairs gathered into jobs of about equal size, and each job turned into tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.tokenizer.core import Tokenizer

JOB_CHARACTERS = 2**20

_JOB_DOCUMENTS = 4096
_CONTEXT_CHARACTERS = 256


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    ends: Tokens
    """The position after each document, or side of a pair, that ends in `tokens`.

    The first document may have begun in an earlier job.
    """
    empty_documents: int = 0


@dataclass(frozen=True)
class Documents:
    """Whole documents."""

    texts: list[str]

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        end_marker = np.array([tokenizer.record.end_id], dtype)
        parts: list[Tokens] = []
        for ids in tokenizer.encode([text for text in self.texts if not text.isspace()]):
            ids = _without_end_markers(ids, tokenizer.record.end_id)
            if len(ids):
                parts += (ids, end_marker)
        tokens = np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else end_marker[:0]
        ends = np.cumsum([len(ids) + 1 for ids in parts[::2]], dtype=np.int64)
        return Encoded(tokens, ends, len(self.texts) - len(ends))


@dataclass(frozen=True)
class SentencePairs:
    """Each side ends in the end marker. A pair with an empty side is dropped whole."""

    pairs: list[tuple[str, ...]]

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        end_id = tokenizer.record.end_id
        texts = [text for pair in self.pairs if not any(map(str.isspace, pair)) for text in pair]
        sides = [_without_end_markers(ids, end_id) for ids in tokenizer.encode(texts)]
        pairs = zip(sides[::2], sides[1::2], strict=True)
        kept = [ids for pair in pairs if all(map(len, pair)) for ids in pair]
        end_marker = np.array([end_id], dtype)
        parts = [part for ids in kept for part in (ids, end_marker)]
        tokens = np.concatenate([end_marker[:0], *parts], dtype=dtype, casting="unsafe")
        ends = np.cumsum([len(ids) + 1 for ids in kept], dtype=np.int64)
        return Encoded(tokens, ends, len(self.pairs) - len(kept) // 2)


@dataclass(frozen=True)
class DocumentPart:
    """A stretch of a long document. Its first `context_tokens` tokens repeat the end of the part before."""

    text: str
    context_tokens: int
    is_last: bool

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        ids = tokenizer.encode([self.text])[0][self.context_tokens :].astype(dtype)
        if not self.is_last:
            return Encoded(ids, np.zeros(0, np.int64))
        end_id = tokenizer.record.end_id
        tokens = np.concatenate([_without_end_markers(ids, end_id), np.array([end_id], dtype)])
        return Encoded(tokens, np.array([len(tokens)]))


def gather(items: Iterable["str | Job"]) -> Iterator["Job"]:
    """Gathers runs of whole documents into jobs, and passes other jobs on in their place."""
    texts: list[str] = []
    characters = 0
    for item in items:
        if isinstance(item, str):
            texts.append(item)
            characters += len(item)
            if characters < JOB_CHARACTERS and len(texts) < _JOB_DOCUMENTS:
                continue
        if texts:
            yield Documents(texts)
            texts, characters = [], 0
        if not isinstance(item, str):
            yield item
    if texts:
        yield Documents(texts)


def gather_pairs(items: Iterable[tuple[str, ...]]) -> Iterator[SentencePairs]:
    pairs: list[tuple[str, ...]] = []
    characters = 0
    for pair in items:
        pairs.append(pair)
        characters += sum(map(len, pair))
        if characters >= JOB_CHARACTERS or len(pairs) >= _JOB_DOCUMENTS:
            yield SentencePairs(pairs)
            pairs, characters = [], 0
    if pairs:
        yield SentencePairs(pairs)


class PartCutter:
    """Cuts a long document so that its parts give the tokens that it would give whole.

    Tokenizers look at neighbouring text, and some treat the start of a text specially. So a cut goes only
    where the text after it leaves the tokens before it alone, and the next part repeats some text as context.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context_tokens = 0
        self.uncut = ""
        self.has_cut = False

    def add(self, text: str) -> DocumentPart | None:
        """The next part, if there is enough text for one and a place to cut it."""
        self.uncut += text
        if len(self.uncut) < JOB_CHARACTERS // 2:
            return None
        latest = len(self.uncut) - _CONTEXT_CHARACTERS
        for cut in range(latest, latest - _CONTEXT_CHARACTERS, -1):
            context_start = cut - _CONTEXT_CHARACTERS
            context, with_rest = self._tokenizer.encode(
                [self.uncut[context_start:cut], self.uncut[context_start:]]
            )
            if np.array_equal(context, with_rest[: len(context)]):
                part = DocumentPart(self.uncut[:cut], self._context_tokens, is_last=False)
                self.uncut, self._context_tokens = self.uncut[context_start:], len(context)
                self.has_cut = True
                return part
        return None

    def finish(self) -> "str | DocumentPart":
        """The last part, or the whole document if it was never cut."""
        return DocumentPart(self.uncut, self._context_tokens, is_last=True) if self.has_cut else self.uncut


@dataclass(frozen=True)
class Retraction:
    """The parts so far of the unfinished document are void, because the rest of its file is bad."""

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> None:
        return None


Job = Documents | SentencePairs | DocumentPart | Retraction


def _without_end_markers(ids: Tokens, end_id: int | None) -> Tokens:
    """Text may already end with the marker, spelled out."""
    while len(ids) and ids.item(-1) == end_id:
        ids = ids[:-1]
    return ids
