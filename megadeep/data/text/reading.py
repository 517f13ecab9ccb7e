"""Input files to a stream of jobs for the tokenizer, with an account of the records that were bad."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal, TypeVar

import numpy as np

from megadeep.data.examples.records import EXAMPLE_KEYS, Completion, example_in
from megadeep.data.examples.rendering import ChatRenderer
from megadeep.data.examples.tokens import EXAMPLE_TYPE, Example, gather_examples
from megadeep.data.indexed.reader import token_type_for
from megadeep.data.text.aligned import aligned_records
from megadeep.data.text.decoding import OnPosition, TextFile
from megadeep.data.text.files import Format, InputFiles
from megadeep.data.text.jobs import Job, gather, in_parts
from megadeep.data.text.records import BadRecord, first_keys, records, text_parts, whole_records
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import UserError

TEXT_KEYS = ("text",)
PAIR_KEYS = ("source", "target")

_BAD_RECORDS_NAMED = 5
_FIELDS_NAMED = 10
_Sound = TypeVar("_Sound")


@dataclass(frozen=True)
class ReadOptions:
    keys: tuple[str, ...] = TEXT_KEYS
    """One for documents; two for sentence pairs, also when they come from aligned files. Dots nest."""
    encoding: str | None = None
    skip_bad: bool = False
    format: Format | None = None
    """The format of every file. If None, each file's name decides."""
    special_tokens: Literal["ids", "text"] = "ids"
    """What a special token that is spelt out in the text becomes."""
    examples: bool = False
    """The records are prompts with completions, or chats, and `keys` is not used."""
    has_own_template: bool = False
    """The user has given a chat template, and so wants chats where a record can be read in two ways."""

    @property
    def dropped(self) -> str:
        """What the log calls the records that gave no tokens."""
        if self.examples:
            return "examples dropped as having nothing to learn"
        return "pairs dropped for an empty side" if self.pairs else "empty documents dropped"

    @property
    def pairs(self) -> bool:
        return len(self.keys) == len(PAIR_KEYS)


def evident_keys(inputs: InputFiles, encoding: str | None = None) -> tuple[str, ...] | None:
    """TEXT_KEYS or PAIR_KEYS, judged by the first record. None if it has both or neither."""
    if inputs.aligned:
        return PAIR_KEYS
    structured = next((file for file in inputs.files if file.format != "text"), None)
    if structured is None:
        return TEXT_KEYS
    found = first_keys(structured, encoding)
    present = [keys for keys in (TEXT_KEYS, PAIR_KEYS) if found.issuperset(keys)]
    return present[0] if len(present) == 1 else None


def holds_examples(inputs: InputFiles, encoding: str | None, rather: bool) -> bool:
    """Whether the first record is a fine-tuning example. If it has `text` or a pair too, `rather` decides."""
    structured = next((file for file in inputs.files if file.format != "text"), None)
    found = first_keys(structured, encoding) if structured else set()
    ours, others = EXAMPLE_KEYS, (TEXT_KEYS, PAIR_KEYS)
    return any(map(found.issuperset, ours)) and (rather or not any(map(found.issuperset, others)))


def special_tokens_note(counts: Counter[str]) -> str:
    commonest = ", ".join(f"{token} {count:,}" for token, count in counts.most_common(5))
    return (
        f"special tokens spelt out in the text became their ids: {counts.total():,} ({commonest}); "
        "--special-tokens text (data.special_tokens in training) keeps them as text"
    )


class DocumentReader:
    def __init__(
        self, tokenizer: Tokenizer, options: ReadOptions, on_position: OnPosition = lambda position: None
    ) -> None:
        """`on_position` is called with the number of bytes read so far, over all the files."""
        self.tokenizer = tokenizer.with_special_as_text() if options.special_tokens == "text" else tokenizer
        """The tokenizer that the jobs must be encoded with."""
        self.dtype: np.dtype = (
            EXAMPLE_TYPE if options.examples else token_type_for(tokenizer.record.vocab_size)
        )
        self._options = options
        self._on_position = on_position
        self._bytes_before_file = 0
        self._renderer = ChatRenderer(template) if (template := tokenizer.record.chat) else None
        self.has_chats = self._could_be_examples = False
        self._unread_fields: dict[str, None] = {}
        self.bad_records = 0
        self.first_bad_records: list[str] = []

    @property
    def remarks(self) -> list[str]:
        """Lines for the log about what was left out of the examples without being an error."""
        counts = self._renderer.remarks.items() if self._renderer else ()
        lines = [f"{what}: {count:,}" for what, count in counts]
        if self._unread_fields:
            lines.append(f"fields that are not read: {', '.join(self._unread_fields)}")
        if self._could_be_examples:
            lines.append(
                "the records are fine-tuning examples too, but all of their `text` is trained on; to learn "
                "only the answers, remove that field or give --chat-template (data.chat_template in training)"
            )
        return lines

    def jobs(self, inputs: InputFiles) -> Iterator[Job]:
        if inputs.aligned:
            source, target = (file.path for file in inputs.files)
            return gather(
                self._sound(aligned_records(source, target, self._options.encoding, self._report_position))
            )
        if self._options.pairs and (plain := [file for file in inputs.files if file.format == "text"]):
            raise UserError(f"{plain[0].path} is plain text, not JSONL or Parquet with sentence pairs")
        if self._options.examples:
            return gather_examples(self._read_examples(inputs))
        if self._options.keys == TEXT_KEYS:
            self._could_be_examples |= holds_examples(inputs, self._options.encoding, rather=True)
        return gather(self._read_files(inputs))

    def _read_examples(self, inputs: InputFiles) -> Iterator[Example]:
        for file in inputs.files:
            if file.format == "text":
                raise UserError(f"{file.path} is plain text among examples; choose the files with a glob")
            yield from self._sound(
                whole_records(file, self._options.encoding, self._report_position, self._example)
            )
            self._bytes_before_file += file.size

    def _example(self, record: dict[str, Any]) -> Example:
        example = example_in(record)
        if len(self._unread_fields) < _FIELDS_NAMED:
            unread = (key[:40] for key, value in record.items() if value not in (None, ""))
            self._unread_fields |= dict.fromkeys(islice(unread, _FIELDS_NAMED))
        if isinstance(example, Completion):
            _check_characters("".join(example))
            return example
        if self._renderer is None:
            raise UserError(
                "the data holds chats, but the tokenizer has no chat template; give one as a Jinja file, "
                "with --chat-template (data.chat_template in training)"
            )
        if self._options.special_tokens == "text":
            raise UserError(
                "--special-tokens text (data.special_tokens in training) is not for chats: "
                "their template's own markers would become text too"
            )
        self.has_chats, rendered = True, self._renderer.example(example)
        _check_characters(rendered.text)
        return rendered

    def _read_files(self, inputs: InputFiles) -> Iterator[tuple[str, ...] | Job]:
        keys, encoding = self._options.keys, self._options.encoding
        for file in inputs.files:
            if file.format == "text":
                yield from self._read_text(file.path)
            else:
                yield from self._sound(records(file, keys, encoding, self._report_position))
            self._bytes_before_file += file.size

    def _read_text(self, path: str) -> Iterator[tuple[str] | Job]:
        encoding, bad_before = self._options.encoding, self.bad_records
        parts = self._sound(text_parts(TextFile(path, encoding, self._report_position)))
        start = list(islice(parts, 2))
        # Parts that are written cannot be taken back, so a long file that may yet be dropped is read first.
        if len(start) == 2 and (self._options.skip_bad or start[0].isspace()):
            has_text = sum(not part.isspace() for part in self._sound(text_parts(TextFile(path, encoding))))
        else:
            has_text = not all(map(str.isspace, start))
        if self.bad_records == bad_before:
            yield from in_parts(path, chain(start, parts) if has_text else [], self.tokenizer.encode)

    def _sound(self, found: Iterable[_Sound | BadRecord]) -> Iterator[_Sound]:
        for record in found:
            if not isinstance(record, BadRecord):
                yield record
            elif not self._options.skip_bad:
                raise UserError(str(record))
            else:
                self.bad_records += 1
                if self.bad_records <= _BAD_RECORDS_NAMED:
                    self.first_bad_records.append(str(record))

    def _report_position(self, position: int) -> None:
        self._on_position(self._bytes_before_file + position)


def _check_characters(text: str) -> None:
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"it holds the escape {half[0]!a}, which is half of a surrogate pair")
