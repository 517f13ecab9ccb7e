"""An imported model's tokenizer, and the copy of it in the new run folder."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megadeep.config.data import BYTE_TOKENIZER
from megadeep.convert.importing.source import Source
from megadeep.data.tokenizer.core import LibraryTokenizer, Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.loading import (
    NeedsTransformers,
    has_tokenizer,
    load_tokenizer,
    restore_tokenizer,
)
from megadeep.export.hf.tokenizer import templates_of
from megadeep.export.tensors import write_json

FOLDER = "tokenizer"


def imported_tokenizer(
    source: Source, own: TokenizerRecord | None, vocab_size: int, warn: Callable[[str], None]
) -> TokenizerRecord:
    """`own` is the record that one of our exports carries."""
    if not has_tokenizer(source.folder):
        if own and own.fingerprint in (BYTE_TOKENIZER, "unknown"):
            return own
        warn(f"{source.name} has no tokenizer, so the model trains only on files of token ids")
        return TokenizerRecord.unknown(vocab_size)
    name = source.name if source.on_hub else str(source.folder)
    try:
        record = replace(load_tokenizer(str(source.folder)).record, name=name)
    except NeedsTransformers as error:
        warn(f"{error}. Without a tokenizer, the model trains only on files of token ids")
        return TokenizerRecord.unknown(vocab_size)
    if own and record.chat and record.templates != own.templates:
        own = own.chatting_as(record)
    if own and own.fingerprint == BYTE_TOKENIZER and not _has_new_tokens(record, own):
        return own
    if own and not _has_new_tokens(record, own):
        with suppress(ValueError):  # Without the markers that the export has added, it is the run's again.
            if (found := _cut_to(record, own.vocab_size)).fingerprint == own.fingerprint:
                return replace(own, definition=found.definition)
    if record.vocab_size > vocab_size >= (cut := _cut_to(record, vocab_size)).vocab_size:
        warn(f"its tokenizer's added tokens from id {vocab_size:,} on have no embedding, and are left out")
        return cut
    return record


def write_tokenizer(tokenizer: Tokenizer, run_folder: Path) -> None:
    """Writes the tokenizer into the run folder in Hugging Face's format, for `data.tokenizer` to name."""
    record, folder = tokenizer.record, run_folder / FOLDER
    folder.mkdir()
    (folder / "tokenizer.json").write_text(tokenizer.standalone_definition() or "", encoding="utf-8")
    end = None if record.end_id is None else tokenizer.spelling(record.end_id)
    write_json(
        folder / "tokenizer_config.json", record.special_tokens | {"eos_token": end} | templates_of(record)
    )


def _cut_to(record: TokenizerRecord, size: int) -> TokenizerRecord:
    """Returns the tokenizer without the added tokens whose ids are `size` or more."""
    definition = json.loads(record.definition or "")
    added = [token for token in definition["added_tokens"] if token["id"] < size]
    cut = LibraryTokenizer(record.name, definition | {"added_tokens": added}, ())
    roles = {role: token for role, token in record.special_tokens.items() if cut.id_of(token) is not None}
    markers = {key: token for key in ("end_id", "start_id") if (token := getattr(record, key)) in range(size)}
    return replace(cut.record.with_templates(record.templates), special_tokens=roles, **markers)


def _has_new_tokens(record: TokenizerRecord, own: TokenizerRecord) -> bool:
    """Besides the markers that an export adds."""
    opened = restore_tokenizer(record)
    assert opened is not None
    added = map(opened.spelling, range(own.vocab_size, record.vocab_size))
    return not all(re.fullmatch(r"<\|(pad|mask|unused-\d+)\|>", token) for token in added)
