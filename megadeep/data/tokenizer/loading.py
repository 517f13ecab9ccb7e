"""Finding and loading a tokenizer: from a file, a folder or the Hugging Face Hub."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megadeep.config.data import BYTE_TOKENIZER
from megadeep.data.text.decoding import MAX_JSON_BYTES, TextFile, read_object, read_text
from megadeep.data.text.foreign import TOKENIZERS, foreign_format
from megadeep.data.tokenizer.chat import ChatTemplate
from megadeep.data.tokenizer.core import ByteTokenizer, LibraryTokenizer, Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.folder import FILES, MAX_TEMPLATE_BYTES, Folder
from megadeep.data.tokenizer.formats import END_TOKEN_KEY, START_TOKEN_KEY, gpt2_in_first_format
from megadeep.data.tokenizer.hub import download
from megadeep.errors import UserError

_IN_A_FOLDER = ("tokenizer.json", "vocab.json")
_OTHER_VOCABULARIES = ("tekken*.json", "*.model*", "*.spm", "*.tiktoken", "vocab.txt", "*.gguf")
_LIKE_GPT2 = (None, "GPT2", "Qwen2", "Roberta", "Bart", "PreTrained", "TokenizersBackend")

# RoBERTa ends with </s>, but also has the <|endoftext|> of GPT-2, whose vocabulary it took.
_USUAL_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS>", "[EOS]", "[SEP]")


class NeedsTransformers(UserError):
    """A folder whose tokenizer only `transformers` can read."""


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """`name` is `bytes`, an absolute path or a Hugging Face name, as `resolve_tokenizer` leaves it."""
    if name == BYTE_TOKENIZER:
        if end_token is not None:
            raise UserError("the byte tokenizer always ends documents with id 256; name no end token")
        return ByteTokenizer()
    path = Path(name) if os.path.isabs(name) else _download(name)
    file = _own_file(path)
    folder = Folder(file.parent) if file.name in _IN_A_FOLDER else None
    try:
        if folder and path.is_dir() and _needs_transformers(file, folder):
            definition, roles = _by_transformers(path)
        else:
            definition, roles = folder.applied(_read(file)) if folder else (_read(file), {})
        if end_token is None:
            end_token = roles.get("eos_token") or definition["model"].get(END_TOKEN_KEY)
        tokenizer = LibraryTokenizer(
            name, definition, _USUAL_END_TOKENS if end_token is None else [end_token]
        )
    except ValueError as error:
        raise UserError(f"{file} is not a usable tokenizer: {error}") from None
    if end_token is not None and tokenizer.record.end_id is None:
        raise UserError(f"the end token {end_token!r} is not in the vocabulary of {name}")
    record = replace(tokenizer.record, start_id=_start_id(tokenizer, definition, folder, roles))
    recorded = _recorded(file, record)
    tokenizer.record = replace(
        record.with_templates((folder and folder.templates()) or recorded.templates),
        start_id=recorded.start_id,
        end_id=recorded.end_id if end_token is None else record.end_id,
        special_tokens=roles or recorded.special_tokens,
    )
    return tokenizer


def trained_tokenizer(name: str, trained: TokenizerRecord) -> Tokenizer:
    """Loads the tokenizer `name` for weights that were trained with the tokenizer `trained`.

    If the two are the same, the stored start token, end token and chat template override those of the files.
    """
    try:
        named = load_tokenizer(name)
    except NeedsTransformers:
        if _bare_fingerprint(name) == trained.fingerprint and (stored := restore_tokenizer(trained)):
            return stored
        raise
    if named.record.fingerprint == trained.fingerprint:
        # A template that only the files have is no loss, and the weights may yet learn it.
        chatting = named.record.chatting_as(trained) if trained.chat else named.record
        tokens = named.record.special_tokens | trained.special_tokens
        trained = replace(trained.with_templates(chatting.templates), name=name, special_tokens=tokens)
        if named.record.definition == trained.definition:  # Building a large one again takes a while.
            named.record = trained
            return named
    elif _bare_fingerprint(name) != trained.fingerprint:
        return named
    return restore_tokenizer(trained) or named


def use_chat_template(tokenizer: Tokenizer, path: str) -> None:
    """Replaces all of the tokenizer's chat templates with the one in a Jinja file."""
    if path.lower().endswith(".json"):
        raise UserError(f"{path} is JSON; save the text of its chat_template as a .jinja file")
    record = tokenizer.record
    markers = {"eos_token": record.end_id, "bos_token": record.start_id}
    tokens = {role: tokenizer.spelling(token) for role, token in markers.items() if token is not None}
    template = ChatTemplate({"default": read_text(path, MAX_TEMPLATE_BYTES)}, tokens | record.special_tokens)
    try:
        template.check()
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    tokenizer.record = replace(record.with_templates(template.sources), special_tokens=template.tokens)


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


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*_IN_A_FOLDER, *_OTHER_VOCABULARIES))


def _own_file(path: Path) -> Path:
    """Returns a folder's tokenizer.json or vocab.json. If it has neither, returns the former's path."""
    if not path.is_dir():
        return path
    if not has_tokenizer(path):
        raise UserError(f"the folder {path} holds neither tokenizer.json nor vocab.json")
    return path / next((name for name in _IN_A_FOLDER if (path / name).exists()), _IN_A_FOLDER[0])


def _needs_transformers(file: Path, folder: Folder) -> bool:
    """Without a tokenizer.json, only the class knows how text is split."""
    return folder.named_class not in _LIKE_GPT2 if file.name == "vocab.json" else not file.exists()


def _by_transformers(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    try:
        from transformers import AutoTokenizer

        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return json.loads(theirs.backend_tokenizer.to_str()), dict(theirs.special_tokens_map)
    except Exception as error:  # It is not installed, or raises whatever the class does.
        reason = str(error).strip().partition("\n")[0]
    if not any((folder / name).exists() for name in ("tokenizer_config.json", "config.json")):
        for pattern in _OTHER_VOCABULARIES:
            for file in filter(Path.is_file, sorted(folder.glob(pattern))):
                _refuse_foreign(file)
    raise NeedsTransformers(
        f"{folder} has no tokenizer.json, so only transformers can read its tokenizer, and that failed: "
        f"{reason}. `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)` writes that file"
    )


def _start_id(
    tokenizer: LibraryTokenizer, definition: dict[str, Any], folder: Folder | None, roles: dict[str, str]
) -> int | None:
    """Finds the start token. An encoder's tokens on both sides of a text, such as [CLS], do not count."""
    spelt = definition["model"].get(START_TOKEN_KEY)
    if spelt is None and folder and folder.settings:
        before, after = tokenizer.framing()
        if len(before) == 1 and (not after or folder.settings.get("add_bos_token")):
            return before[0]
        if folder.settings.get("add_bos_token") and not (folder.path / "tokenizer.json").exists():
            spelt = roles.get("bos_token")
    return None if spelt is None else tokenizer.id_of(spelt)


def _bare_fingerprint(name: str) -> str | None:
    """Returns the fingerprint of a tokenizer's main file, without what the folder's other files add."""
    with suppress(UserError, ValueError):
        if name != BYTE_TOKENIZER:
            file = _own_file(Path(name) if os.path.isabs(name) else _download(name))
            return LibraryTokenizer(name, _read(file), ()).record.fingerprint
    return None


def _refuse_foreign(file: Path) -> None:
    if message := foreign_format(TOKENIZERS, str(file), TextFile(str(file)).head()):
        raise UserError(message)


def _download(name: str) -> Path:
    return download(name, FILES, "is not a file, and no tokenizer of that name came from Hugging Face")


def _read(file: Path) -> dict[str, Any]:
    _refuse_foreign(file)
    content = read_object(file)
    if isinstance(content.get("model"), dict):
        return content
    for token, token_id in content.items():
        if type(token_id) is not int or not 0 <= token_id < 2**31:
            raise UserError(
                f"{file} is neither a tokenizer.json nor a vocab.json: {token[:40]!r} has no valid id"
            )
    end_tokens = [token for token in _USUAL_END_TOKENS if token in content]
    return gpt2_in_first_format(content, _read_merges(file, content), end_tokens[:1])


def _read_merges(vocab_file: Path, vocab: dict[str, int]) -> list[tuple[str, str]]:
    names = [f"{vocab_file.stem.removesuffix('vocab')}merges.txt", "merges.txt", "vocab.bpe"]
    file = next((vocab_file.with_name(name) for name in names if vocab_file.with_name(name).exists()), None)
    if file is None:
        for pieces in sorted(vocab_file.parent.glob("*.spm")):  # As Marian's models have.
            _refuse_foreign(pieces)
        raise UserError(f"{vocab_file} needs its merges beside it, as {names[0]}")
    merges: list[tuple[str, str]] = []
    for number, line in enumerate(read_text(str(file), MAX_JSON_BYTES).split("\n"), 1):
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


def _recorded(file: Path, record: TokenizerRecord) -> TokenizerRecord:
    """Returns the record that a dataset or a checkpoint keeps beside this file, or else `record`."""
    is_prefixed = file.name.endswith(".tokenizer.json")
    beside = file.name.removesuffix("tokenizer.json") + "meta.json" if is_prefixed else "manifest.json"
    with suppress(UserError, KeyError, TypeError, AttributeError):  # There is none, or another program's.
        stored = TokenizerRecord(**read_object(file.with_name(beside))["tokenizer"])
        if stored.fingerprint == record.fingerprint and stored.end_id in range(record.vocab_size):
            return stored
    return record
