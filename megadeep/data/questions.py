"""Reads a file of multiple-choice questions, and tokenises it as lm-evaluation-harness does."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.text.files import InputFile
from megadeep.data.text.records import UNDECODABLE, BadRecord, whole_records
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import UserError

# Every rank holds a whole file's tokens. A context counts once for each of its choices.
MAX_CHARACTERS = 2**28
MAX_CHOICES = 2**20
_DELIMITER = " "  # between a context and a choice: the harness's default `target_delimiter`
_ENCODED_AT_ONCE = 256  # questions


class Choice(NamedTuple):
    ids: Tokens  # of the context, and then of the choice
    scored: int  # how many of the last ids are the choice's


class Question(NamedTuple):
    choices: list[Choice]
    answer: int


class _Text(NamedTuple):
    context: str
    choices: list[str]
    answer: int


def read_questions(path: str, tokenizer: Tokenizer) -> list[Question]:
    """Returns the questions of a JSONL file of {context, choices, answer}, with no context cut yet."""
    questions: list[Question] = []
    texts = _texts(path)
    while some := list(islice(texts, _ENCODED_AT_ONCE)):
        contexts = tokenizer.encode([text.context.rstrip() for text in some])
        joined = [f"{text.context}{_DELIMITER}{choice}" for text in some for choice in text.choices]
        wholes = iter(tokenizer.encode(joined))
        for text, context in zip(some, contexts, strict=True):
            place = f"{path}, question {len(questions) + 1}"
            opening = _opening(context, tokenizer, place)
            endings = [whole[len(context) :] for whole in islice(wholes, len(text.choices))]
            for number, ending in enumerate(endings):
                if not len(ending):
                    raise UserError(f"{place}: choice {number} adds no token to its context")
            choices = [Choice(_joined(opening, ending), len(ending)) for ending in endings]
            questions.append(Question(choices, text.answer))
    if not questions:
        raise UserError(f"{path} holds no question")
    return questions


def _opening(context: Tokens, tokenizer: Tokenizer, place: str) -> Tokens:
    """The ids before a choice. The first one is never scored, so there must be one."""
    if len(ids := tokenizer.with_start(context)):
        return ids
    if tokenizer.record.end_id is None:
        raise UserError(f"{place}: the context is empty, and the tokenizer has no start or end token for it")
    return np.array([tokenizer.record.end_id])


def _joined(*parts: Tokens) -> Tokens:
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")


def _texts(path: str) -> Iterator[_Text]:
    characters = choices = 0
    for found in whole_records(InputFile(path, "jsonl", 0), None, lambda _: None, _in_record):
        if isinstance(found, BadRecord):
            # The usual message offers data.encoding, which describes the training data alone.
            advice = "the bytes are not valid UTF-8; save the file as UTF-8"
            raise UserError(f"{found.place}: {advice if found.problem == UNDECODABLE else found.problem}")
        characters += sum(len(found.context) + len(choice) for choice in found.choices)
        choices += len(found.choices)
        if characters > MAX_CHARACTERS or choices > MAX_CHOICES:
            raise UserError(
                f"{path} is over the limit of {MAX_CHOICES:,} choices, or of {MAX_CHARACTERS:,} characters "
                "with each context counted once for each choice; use a part of it"
            )
        yield found


def _in_record(record: dict[str, Any]) -> _Text:
    for key in _Text._fields:
        if key not in record:
            found = [name[:40] for name in islice(record, 10)]
            raise ValueError(f"a question needs 'context', 'choices' and 'answer', but has only {found}")
    context, choices, answer = (record[key] for key in _Text._fields)
    if not isinstance(context, str):
        raise ValueError(f"'context' must be text, which may be empty, not {context!r:.60}")
    if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(c, str) for c in choices)):
        raise ValueError(f"'choices' must be a list of two or more texts, not {choices!r:.60}")
    if half := re.search("[\ud800-\udfff]", "".join([context, *choices])):
        raise ValueError(f"it holds the escape {half[0]!a}, which is half of a surrogate pair")
    return _Text(context, choices, _index(answer, choices))


def _index(answer: Any, choices: Sequence[str]) -> int:
    """Text is refused, because "1" might be the second choice, the first, or the one that reads 1."""
    if type(answer) not in (int, float) or answer not in range(len(choices)):
        raise ValueError(
            f"'answer' must be the right choice's index, as a number from 0 to {len(choices) - 1}, "
            f"not {answer!r:.60}"
        )
    return int(answer)
