"""Builds an export's tokenizer.json and tokenizer_config.json."""

import json
from collections.abc import Callable
from typing import Any

from megadeep.checkpoint.manifest import Imported
from megadeep.data.tokenizer.core import ByteTokenizer, LibraryTokenizer, Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.formats import Part, bytes_in_first_format, in_first_format, special_token
from megadeep.data.vocabulary import trained_vocabulary
from megadeep.export.hf.carrying import carried_tokenizer
from megadeep.model.spec import ModelSpec


def tokenizer_files(
    tokenizer: Tokenizer, spec: ModelSpec, warn: Callable[[str], None], imported: Imported | None = None
) -> dict[str, Any]:
    vocabulary = trained_vocabulary(tokenizer, spec.vocabulary.size, spec.config.arch)
    definition, end_id = _definition(tokenizer, warn), tokenizer.record.end_id
    roles = {
        role: tokenizer.spelling(at)
        for role, at in vocabulary.special_ids.items()
        if role not in vocabulary.added
    }
    named = {role.removesuffix("_token"): token for role, token in tokenizer.record.special_tokens.items()}
    if vocabulary.added:
        # An added token gets the next free id, whatever its entry says, so the gap must be filled.
        added = {vocabulary.special_ids[role]: role for role in vocabulary.added}
        for token_id in range(tokenizer.record.vocab_size, vocabulary.size):
            spelling = f"<|{added.get(token_id) or f'unused-{token_id}'}|>"
            definition["added_tokens"].append(special_token(spelling, token_id))
        roles |= {role: f"<|{role}|>" for role in vocabulary.added}
        if "mask" in vocabulary.added:
            _fit_the_mask(definition, tokenizer, vocabulary.special_ids["mask"])
    if end_id is not None:
        end = tokenizer.spelling(end_id)
        roles = ({} if imported else {"bos": end, "pad": end}) | named | {"eos": end} | roles
        if spec.config.arch == "encoder-decoder":
            definition["post_processor"] = _adding(end, end_id, before=False)
    if (start_id := tokenizer.record.start_id) is not None and spec.config.arch != "encoder-decoder":
        definition["post_processor"] = _adding(tokenizer.spelling(start_id), start_id, before=True)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": spec.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "padding_side": "left" if spec.config.arch == "decoder" else "right",
    }
    # Bytes spell no special token in training. But a mask, and a chat's markers, must be written somehow.
    spells_markers = spec.config.arch == "encoder" or tokenizer.record.chat is not None
    settings["split_special_tokens"] = tokenizer.record.definition is None and not spells_markers
    settings |= {f"{role}_token": spelling for role, spelling in (named | roles).items()}
    settings |= templates_of(tokenizer.record)
    settings = carried_tokenizer(settings, imported) if imported else settings
    return {"tokenizer.json": definition, "tokenizer_config.json": settings}


def templates_of(record: TokenizerRecord) -> dict[str, Any]:
    """Returns the chat templates in the form in which tokenizer_config.json holds them."""
    listed = [{"name": name, "template": source} for name, source in record.templates.items()]
    return {"chat_template": listed if record.named_templates else record.chat_template} if listed else {}


def _definition(tokenizer: Tokenizer, warn: Callable[[str], None]) -> Part:
    record = tokenizer.record
    if record.definition is None:
        special = range(ByteTokenizer.END_ID, record.vocab_size)
        return bytes_in_first_format({tokenizer.spelling(token): token for token in special})
    stored = json.loads(record.definition) | {"post_processor": None}
    try:
        older = in_first_format(stored)
        if LibraryTokenizer(record.name, older, ()).record.fingerprint == record.fingerprint:
            return older
    except ValueError:
        pass
    warn("this tokenizer cannot be written in the older format, so loading it needs tokenizers 1.0 or newer")
    return stored


def _fit_the_mask(definition: Part, tokenizer: Tokenizer, mask_id: int) -> None:
    """Sets the mask token's flags so that it replaces a word and the space before it, as in training."""
    one, two, three = (ids.tolist() for ids in tokenizer.encode(["a", "a a", "a a a"]))
    entry = next(token for token in definition["added_tokens"] if token["id"] == mask_id)
    for flags in ({}, {"lstrip": True}, {"normalized": True}):
        added = [token | flags if token is entry else token for token in definition["added_tokens"]]
        trial = LibraryTokenizer("", definition | {"added_tokens": added}, ())
        if trial.encode([f"a {entry['content']} a"])[0].tolist() == [*one, mask_id, *three[len(two) :]]:
            entry |= flags
            return


def _adding(token: str, token_id: int, before: bool) -> Part:
    """A post-processor that puts the token before or after each text."""

    def framed(text: str) -> list[Part]:
        pieces = [{"Sequence": {"id": text, "type_id": 0}}, {"SpecialToken": {"id": token, "type_id": 0}}]
        return pieces[::-1] if before else pieces

    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
