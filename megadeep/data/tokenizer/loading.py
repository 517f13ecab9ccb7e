"""Finding and loading a tokenizer: from a file, a folder or the Hugging Face Hub."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megadeep.config.data import BYTE_TOKENIZER
from megadeep.data.text.decoding import TextFile, read_text
from megadeep.data.text.foreign import TOKENIZERS, foreign_format
from megadeep.data.tokenizer.chat import ChatTemplate
from megadeep.data.tokenizer.core import ByteTokenizer, LibraryTokenizer, Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.formats import END_TOKEN_KEY, gpt2_in_first_format
from megadeep.errors import UserError

MAX_TOKENIZER_BYTES = 256 * 2**20
MAX_TEMPLATE_BYTES = 2**20
_IN_A_FOLDER = ("tokenizer.json", "vocab.json")

# RoBERTa ends with </s>, but also has the <|endoftext|> of GPT-2, whose vocabulary it took.
_USUAL_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS>", "[EOS]", "[SEP]")


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """`name` is `bytes`, an absolute path or a Hugging Face name, as `resolve_tokenizer` leaves it."""
    if name == BYTE_TOKENIZER:
        if end_token is not None:
            raise UserError("the byte tokenizer always ends documents with id 256; name no end token")
        return ByteTokenizer()
    file = _local_file(Path(name)) if os.path.isabs(name) else _download(name)
    try:
        definition = _read(file)
        if end_token is None:
            end_token = _named_tokens(file).get("eos_token") or definition["model"].get(END_TOKEN_KEY)
        tokenizer = LibraryTokenizer(
            name, definition, _USUAL_END_TOKENS if end_token is None else [end_token]
        )
    except ValueError as error:
        raise UserError(f"{file} is not a usable tokenizer: {error}") from None
    record, recorded = tokenizer.record, _recorded(file, tokenizer.record)
    if end_token is not None and record.end_id is None:
        raise UserError(f"the end token {end_token!r} is not in the vocabulary of {name}")
    tokenizer.record = replace(
        record,
        end_id=recorded.end_id if end_token is None else record.end_id,
        chat_template=_configured_template(file) or recorded.chat_template,
        special_tokens=_named_tokens(file) or recorded.special_tokens,
    )
    return tokenizer


def use_chat_template(tokenizer: Tokenizer, path: str) -> None:
    """Replaces the tokenizer's own by that in a Jinja file."""
    if path.lower().endswith(".json"):
        raise UserError(f"{path} is JSON; save the text of its chat_template as a .jinja file")
    record = tokenizer.record
    tokens = {} if record.end_id is None else {"eos_token": tokenizer.spelling(record.end_id)}
    template = ChatTemplate(read_text(path, MAX_TEMPLATE_BYTES), tokens | record.special_tokens)
    try:
        template.check()
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    tokenizer.record = replace(record, chat_template=template.source, special_tokens=template.tokens)


def restore_tokenizer(record: TokenizerRecord) -> Tokenizer | None:
    """The tokenizer that `record` describes, with no download. None if it holds no definition."""
    if record.fingerprint == ByteTokenizer.record.fingerprint:
        of_bytes = ByteTokenizer()
        of_bytes.record = record
        return of_bytes
    if record.definition is None:
        return None
    try:
        tokenizer = LibraryTokenizer(record.name, json.loads(record.definition), ())
    except ValueError as error:
        raise UserError(f"the stored tokenizer {record.name!r} is damaged: {error}") from None
    if tokenizer.record.fingerprint != record.fingerprint:
        raise UserError(f"the stored tokenizer is not {record.name!r}, the one on record")
    tokenizer.record = record
    return tokenizer


def _local_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    for name in _IN_A_FOLDER:
        if os.path.exists(path / name):
            return path / name
    for pattern in ("tekken*.json", "*.model*", "*.spm", "*.tiktoken", "vocab.txt", "*.gguf"):
        for file in filter(Path.is_file, sorted(path.glob(pattern))):
            _refuse_foreign(file)
    raise UserError(f"the folder {path} holds neither tokenizer.json nor vocab.json")


def _refuse_foreign(file: Path) -> None:
    if message := foreign_format(TOKENIZERS, str(file), TextFile(str(file)).head()):
        raise UserError(message)


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise UserError(
            f"{name!r} is not a file, and a tokenizer from the Hugging Face Hub needs its client: "
            "`pip install huggingface-hub`"
        ) from None

    def fetch(file_name: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file_name))
        except EntryNotFoundError:
            return None

    try:
        file = fetch("tokenizer.json") or (fetch("merges.txt") and fetch("vocab.json"))
        if file:
            fetch("tokenizer_config.json")
            fetch("chat_template.jinja")
            return file
        reason = (
            "it has no tokenizer.json, or the Hub cannot be reached. A tokenizer in another format "
            "is converted by `transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(OUT)`"
        )
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
    raise UserError(f"{name!r} is not a file, and no tokenizer of that name came from Hugging Face: {reason}")


def _read(file: Path) -> dict[str, Any]:
    _refuse_foreign(file)
    content = _read_object(file)
    if isinstance(content.get("model"), dict):
        return content
    for token, token_id in content.items():
        if type(token_id) is not int or not 0 <= token_id < 2**31:
            raise UserError(
                f"{file} is neither a tokenizer.json nor a vocab.json: {token[:40]!r} has no valid id"
            )
    end_tokens = [token for token in _USUAL_END_TOKENS if token in content]
    return gpt2_in_first_format(content, _read_merges(file, content), end_tokens[:1])


def _read_object(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(str(file), MAX_TOKENIZER_BYTES))
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{file} is nested too deeply") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} does not hold a JSON object")
    return content


def _read_merges(vocab_file: Path, vocab: dict[str, int]) -> list[tuple[str, str]]:
    names = [f"{vocab_file.stem.removesuffix('vocab')}merges.txt", "merges.txt", "vocab.bpe"]
    file = next((vocab_file.with_name(name) for name in names if vocab_file.with_name(name).exists()), None)
    if file is None:
        for pieces in sorted(vocab_file.parent.glob("*.spm")):  # As Marian's models have.
            _refuse_foreign(pieces)
        raise UserError(f"{vocab_file} needs its merges beside it, as {names[0]}")
    merges: list[tuple[str, str]] = []
    for number, line in enumerate(read_text(str(file), MAX_TOKENIZER_BYTES).split("\n"), 1):
        parts = line.split()
        if not parts or (not merges and parts[0].startswith("#version")):
            continue
        if len(parts) != 2:
            raise UserError(f"{file}, line {number}: a merge is two tokens with a space between them")
        merges.append((parts[0], parts[1]))
    # Apart from special tokens, each token of several characters is made by a merge.
    compound_tokens = sum(len(token) > 1 for token in vocab)
    if len(merges) < compound_tokens // 2:
        raise UserError(
            f"{file} has {len(merges):,} merges for the {len(vocab):,} tokens of {vocab_file}: "
            "it is cut, or the two files are not a pair"
        )
    return merges


def _settings(file: Path) -> dict[str, Any]:
    """Those of a Hugging Face folder, if `file` is that folder's tokenizer."""
    config_file = file.with_name("tokenizer_config.json")
    is_own = file.name in _IN_A_FOLDER and config_file.exists()
    return _read_object(config_file) if is_own else {}


def _named_tokens(file: Path) -> dict[str, str]:
    named = {key: value for key, value in _settings(file).items() if key.endswith("_token")}
    spelt = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: token for key, token in spelt.items() if isinstance(token, str)}


def _configured_template(file: Path) -> str | None:
    settings, apart = _settings(file), file.with_name("chat_template.jinja")
    source = settings.get("chat_template")
    if file.name in _IN_A_FOLDER and apart.exists():
        source = read_text(str(apart), MAX_TEMPLATE_BYTES)
    if isinstance(source, list):  # Several, by name.
        by_name = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
        source = by_name.get("default")
    return source if isinstance(source, str) else None


def _recorded(file: Path, record: TokenizerRecord) -> TokenizerRecord:
    """A copy in a prepared dataset or a checkpoint has the end token and the chat template of that."""
    is_prefixed = file.name.endswith(".tokenizer.json")
    beside = file.name.removesuffix("tokenizer.json") + "meta.json" if is_prefixed else "manifest.json"
    with suppress(UserError, KeyError, TypeError, AttributeError):  # There is none, or another program's.
        stored = TokenizerRecord(**_read_object(file.with_name(beside))["tokenizer"])
        if stored.fingerprint == record.fingerprint and stored.end_id in range(record.vocab_size):
            return stored
    return record
