"""Fine-tuning examples to tokens. An id that does not count in the loss is stored as ~id."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.text.examples import Example
from megadeep.data.text.jobs import JOB_CHARACTERS, Encoded, without_end_tokens
from megadeep.data.tokenizer.core import Tokenizer

EXAMPLE_TYPE = np.dtype("<i4")


@dataclass(frozen=True)
class WholeExamples:
    """One with nothing to learn is dropped."""

    examples: list[Example]

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        kept, special = [], Counter[str]()
        for example in self.examples:
            is_chat = example.contents is not None
            ids, counted = (_chat if is_chat else _completion)(example, tokenizer)
            counted[:1] = False  # Nothing predicts the first token.
            if counted.any():
                kept.append(np.where(counted, ids, ~ids)[: np.flatnonzero(counted)[-1] + 1])
            texts = example.contents or [example.text]
            special += tokenizer.count_special(texts, tokenizer.encode(texts))
        tokens = np.concatenate([np.zeros(0, dtype), *kept], dtype=dtype, casting="unsafe")
        ends = np.cumsum([len(ids) for ids in kept], dtype=np.int64)
        return Encoded(tokens, ends, len(self.examples) - len(kept), special)


def gather_examples(examples: Iterable[Example]) -> Iterator[WholeExamples]:
    job: list[Example] = []
    characters = 0
    for example in examples:
        job.append(example)
        if (characters := characters + len(example.text)) >= JOB_CHARACTERS:
            yield WholeExamples(job)
            job, characters = [], 0
    if job:
        yield WholeExamples(job)


def _completion(example: Example, tokenizer: Tokenizer) -> tuple[Tokens, np.ndarray]:
    """The prompt gets the ids that it has alone, as it will in generation. The end token follows."""
    (text, [(cut, _)], _), end = example, np.array([tokenizer.record.end_id])
    prompt, completion, whole = tokenizer.encode([text[:cut], text[cut:], text])
    ids, start = np.concatenate([prompt, completion]), len(prompt)
    if tokenizer.decode(ids.tolist()) != tokenizer.decode(whole.tolist()):  # It puts a space before a text.
        ids, start = whole, _shared(prompt, whole)
    completion = without_end_tokens(ids[start:], tokenizer.record.end_id)
    prompt = ids[:start] if start else end
    ids = np.concatenate([prompt, completion, end], dtype=np.int64, casting="unsafe")
    return ids, (np.arange(len(ids)) >= len(prompt)) & bool(text[cut:].strip())


def _chat(example: Example, tokenizer: Tokenizer) -> tuple[Tokens, np.ndarray]:
    """The chat is tokenised whole. A token that reaches into a turn from its header counts."""
    cuts = [cut for stretch in example.counted for cut in stretch]
    whole, *prefixes = tokenizer.encode_chats([example.text, *(example.text[:cut] for cut in cuts)])
    counted, places = np.zeros(len(whole), bool), [_shared(prefix, whole) for prefix in prefixes]
    for start, stop in zip(places[0::2], places[1::2], strict=True):
        counted[start:stop] = True
    return whole.astype(np.int64), counted


def _shared(first: Tokens, second: Tokens) -> int:
    """The length of their common start."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
