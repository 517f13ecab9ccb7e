"""An imported model's tokenizer, and the copy of it in the new run folder."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megadeep.config.data import BYTE_TOKENIZER
from megadeep.convert.importing.source import Source
from megadeep.data.tokenizer.core import LibraryTokenizer, TokenizerRecord
from megadeep.data.tokenizer.loading import load_tokenizer, restore_tokenizer
from megadeep.export.tensors import write_json

FOLDER = "tokenizer"


def imported_tokenizer(
    source: Source, own: TokenizerRecord | None, vocab_size: int, warn: Callable[[str], None]
) -> TokenizerRecord:
    """`own` is the record that one of our exports carries."""
    if not any((source.folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        if own and own.fingerprint in (BYTE_TOKENIZER, "unknown"):
            return own
        warn(f"{source.name} has no tokenizer.json, so the model trains only on files of token ids")
        return TokenizerRecord.unknown(vocab_size)
    record = replace(load_tokenizer(str(source.folder)).record, name=source.name)
    if own and record.chat_template not in (None, own.chat_template):
        own = own.chatting_as(record)
    if own and own.fingerprint == BYTE_TOKENIZER and not _has_new_tokens(record, own):
        return own
    if own and not _has_new_tokens(
        record, own
    ):  # Without the markers that the export has added, it is the run's tokenizer again.
        definition = source.json("tokenizer.json")
        added = [token for token in definition.get("added_tokens", []) if token["id"] < own.vocab_size]
        with suppress(ValueError):
            found = LibraryTokenizer(own.name, definition | {"added_tokens": added}, ()).record
            if found.fingerprint == own.fingerprint:
                return replace(own, definition=found.definition)
    elif (start := record.special_tokens.get("bos_token")) and _is_prepended(source, start):
        warn(f"its tokenizer puts {start} before each text, and megadeep does not; spell it in prompts")
    return record


def write_tokenizer(record: TokenizerRecord, end_token: str | None, run_folder: Path) -> None:
    """As a Hugging Face folder, which is what `data.tokenizer` then names."""
    assert record.definition is not None
    (folder := run_folder / FOLDER).mkdir()
    (folder / "tokenizer.json").write_text(record.definition, encoding="utf-8")
    settings = record.special_tokens | {"eos_token": end_token, "chat_template": record.chat_template}
    write_json(folder / "tokenizer_config.json", settings)


def _has_new_tokens(record: TokenizerRecord, own: TokenizerRecord) -> bool:
    """Besides the markers that an export adds."""
    opened = restore_tokenizer(record)
    assert opened is not None
    added = map(opened.spelling, range(own.vocab_size, record.vocab_size))
    return not all(re.fullmatch(r"<\|(pad|mask|unused-\d+)\|>", token) for token in added)


def _is_prepended(source: Source, token: str) -> bool:
    template = json.dumps(source.json("tokenizer.json").get("post_processor"), ensure_ascii=False)
    return bool(source.json("tokenizer_config.json").get("add_bos_token")) or token in template
