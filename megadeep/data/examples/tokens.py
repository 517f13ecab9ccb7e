"""Fine-tuning examples to tokens. An id that does not count in the loss is stored as ~id."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.examples.records import Completion
from megadeep.data.examples.rendering import Rendered
from megadeep.data.text.jobs import (
    CONTEXT_CHARACTERS,
    JOB_CHARACTERS,
    Encode,
    Encoded,
    encode_in_parts,
    without_end_tokens,
)
from megadeep.data.tokenizer.core import Tokenizer

EXAMPLE_TYPE = np.dtype("<i4")
_AGREEING_TOKENS = 8

Example = Completion | Rendered


@dataclass(frozen=True)
class WholeExamples:
    """A job that tokenises examples. It drops any example in which no token counts in the loss."""

    examples: list[Example]

    def encode(self, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
        kept, special = [], Counter[str]()
        for example in self.examples:
            if isinstance(example, Rendered):
                (ids, counted), texts = _chat(example, tokenizer), example.contents
            else:
                (ids, counted), texts = _completion(example, tokenizer), list(example)
            counted[:1] = False  # Nothing predicts the first token.
            if counted.any():
                kept.append(np.invert(ids, out=ids, where=~counted))
            special += tokenizer.count_special(
                texts, [encode_in_parts(text, tokenizer.encode) for text in texts]
            )
        tokens = np.concatenate([np.zeros(0, dtype), *kept], dtype=dtype)
        ends = np.cumsum([len(ids) for ids in kept], dtype=np.int64)
        return Encoded(tokens, ends, len(self.examples) - len(kept), special)


def gather_examples(examples: Iterable[Example]) -> Iterator[WholeExamples]:
    job: list[Example] = []
    characters = 0
    for example in examples:
        job.append(example)
        characters += len(example.text) if isinstance(example, Rendered) else sum(map(len, example))
        if characters >= JOB_CHARACTERS:
            yield WholeExamples(job)
            job, characters = [], 0
    if job:
        yield WholeExamples(job)


def _completion(example: Completion, tokenizer: Tokenizer) -> tuple[Tokens, np.ndarray]:
    """Tokenises the prompt on its own, as generation will, and adds the completion and the end token."""
    end, prompt = np.array([tokenizer.record.end_id]), encode_in_parts(example.prompt, tokenizer.encode)
    seam = example.prompt[-CONTEXT_CHARACTERS:], example.completion[:CONTEXT_CHARACTERS]
    left, right, joined = (ids.tolist() for ids in tokenizer.encode([*seam, "".join(seam)]))
    if tokenizer.decode(left + right) == tokenizer.decode(joined):
        completion = encode_in_parts(example.completion, tokenizer.encode)
    else:  # It puts a space before a text.
        whole = encode_in_parts("".join(example), tokenizer.encode)
        prompt, completion = np.split(whole, [_shared(prompt, whole)])
    prompt = tokenizer.with_start(prompt)
    prompt = prompt if len(prompt) else end
    ids = _joined(prompt, without_end_tokens(completion, tokenizer.record.end_id), end)
    counted = np.full(len(ids), bool(example.completion.strip()))
    counted[: len(prompt)] = False
    return ids, counted


def _chat(chat: Rendered, tokenizer: Tokenizer) -> tuple[Tokens, np.ndarray]:
    """The chat is tokenised whole, and ends with its last turn that counts.

    A token that is partly in a turn counts.
    """
    whole = encode_in_parts(chat.text, tokenizer.encode_chats)
    cuts = [cut for stretch in chat.counted for cut in stretch]
    places = list(_places(chat.text, cuts, whole, tokenizer.encode_chats))
    ids = _joined(whole[: places[-1][1] if places else 0])
    if chat.is_open:
        ids = _joined(without_end_tokens(ids, tokenizer.record.end_id), np.array([tokenizer.record.end_id]))
    counted = np.zeros(len(ids), bool)
    for (start, _), (_, stop) in zip(places[0::2], places[1::2], strict=True):
        counted[start:stop] = True
    counted[-1:] = True
    return ids, counted


def _places(text: str, cuts: list[int], whole: Tokens, encode: Encode) -> Iterator[tuple[int, int]]:
    """Yields for each cut the number of tokens before it, without and with a token that the cut splits.

    The text is tokenised once more, from cut to cut, each time with a little of what came before.
    """
    first, context, done = 0, 0, 0  # Without its first `context` ids, text[first:] gives whole[done:].
    for cut in cuts:
        ids = encode_in_parts(text[first:cut], encode)
        same = _shared(ids[context:], whole[done:])
        split = max(0, len(ids) - context - same)
        yield done + same, done + same + bool(split)
        if cut - first > 2 * CONTEXT_CHARACTERS:
            tail, agreeing = encode([text[cut - CONTEXT_CHARACTERS : cut]])[0], split + _AGREEING_TOKENS
            if len(tail) > agreeing and np.array_equal(tail[-agreeing:], ids[-agreeing:]):
                first, context, done = cut - CONTEXT_CHARACTERS, len(tail) - split, done + same


def _joined(*parts: Tokens) -> Tokens:
    return np.concatenate(parts, dtype=EXAMPLE_TYPE, casting="unsafe")


def _shared(first: Tokens, second: Tokens) -> int:
    """The length of their common start."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
