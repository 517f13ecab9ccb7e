"""tokenizer.json has two formats. `tokenizers` 1 writes the second; `transformers` 5 reads only the first."""

import json
import re
from typing import Any

Part = dict[str, Any]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
END_TOKEN_KEY, START_TOKEN_KEY = "megadeep_end_token", "megadeep_start_token"
"""Our keys in tokenizer.json. They go under "model", where every version of the library ignores them."""
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def special_token(token: str, token_id: int) -> Part:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": token, "special": True, **flags}


def first_format(model: Part, special: dict[str, int], **parts: Part) -> Part:
    added = [special_token(*entry) for entry in special.items()]
    return {"version": "1.0", "added_tokens": added, "model": model, **parts}


def bytes_in_first_format(special: dict[str, int]) -> Part:
    """Builds a tokenizer.json for bytes. A byte's id is its value, and its spelling is GPT-2's."""
    printable = [byte for byte in range(33, 256) if not 127 <= byte <= 160 and byte != 173]
    moved = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(moved)}
    model = {"type": "BPE", "vocab": vocab | special, "merges": []}
    return first_format(model, special, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)


def gpt2_in_first_format(vocab: dict[str, int], merges: list[tuple[str, str]], special: list[str]) -> Part:
    """GPT-2's scheme, which is what a vocab.json and its merges mean to Megatron."""
    model, words = {"type": "BPE", "vocab": vocab, "merges": merges}, BYTE_LEVEL | {"use_regex": True}
    return first_format(model, {token: vocab[token] for token in special}, pre_tokenizer=words, decoder=words)


def with_model_keys(definition: str, keys: dict[str, str]) -> str:
    """Adds keys under "model" by editing the text, because parsing a large vocabulary is slow."""
    entry = "".join(f'"{key}":{json.dumps(value)},' for key, value in keys.items())
    return re.sub(r'"model":\s*\{', lambda start: start[0] + entry, definition, count=1)


def without_special_pieces(definition: Part) -> Part:
    """Respells a Unigram model's special tokens, which it would otherwise match in ordinary text."""
    if definition["model"].get("type") != "Unigram":
        return definition
    added = definition["added_tokens"]
    hidden = {token["content"]: "\uffff" * 8 + token["content"] for token in added if token["special"]}
    vocab = [[hidden.get(piece, piece), score] for piece, score in definition["model"]["vocab"]]
    added = [token | {"content": hidden.get(token["content"], token["content"])} for token in added]
    return definition | {"added_tokens": added, "model": definition["model"] | {"vocab": vocab}}


def in_first_format(definition: Part) -> Part:
    if definition.get("version") != "2.0":
        return definition
    older = json.loads(json.dumps(definition), object_hook=_older_part)
    older.pop("role_to_token", None)
    piece, splitter = older.pop("piece_normalizer", None) or {}, older.get("pre_tokenizer")
    splitters = splitter.get("pretokenizers", [splitter]) if splitter else []
    if piece.get("type") == "Metaspace":
        splitters = _with_metaspace(piece, splitters)
    if older["model"].pop("byte_level", False):
        splitters = _with_byte_level(splitters, piece.get("type") == "PrefixSpace")
    splitter = {"type": "Sequence", "pretokenizers": splitters} if splitters else None
    return older | {"version": "1.0", "pre_tokenizer": splitter, "post_processor": None}


def _older_part(part: Part) -> Part:
    if isinstance(part.get("Regex"), dict):
        return {"Regex": part["Regex"]["pattern"]}
    if isinstance(part.get("control"), bool):  # In an added token; in a vocabulary it would be an id.
        del part["control"]
    if part.get("type") == "Split":
        return {"behavior": "Isolated", "invert": False} | part
    return BYTE_LEVEL | part if part.get("type") == "ByteLevel" else part


def _with_byte_level(splitters: list[Part], prefix_space: bool) -> list[Part]:
    words = {"type": "Split", "pattern": {"Regex": _GPT2_WORDS}, "behavior": "Isolated", "invert": False}
    if splitters and splitters[-1] == words:
        return [*splitters[:-1], BYTE_LEVEL | {"use_regex": True, "add_prefix_space": prefix_space}]
    return [*splitters, BYTE_LEVEL | {"add_prefix_space": prefix_space}]


def _with_metaspace(piece: Part, splitters: list[Part]) -> list[Part]:
    space = piece["replacement"]
    on_space = {
        "type": "Split",
        "pattern": {"String": space},
        "behavior": "MergedWithNext",
        "invert": False,
    }
    splits = splitters[:1] == [on_space]
    metaspace = {
        "type": "Metaspace",
        "replacement": space,
        "prepend_scheme": piece["prepend"],
        "split": splits,
    }
    words = [{"type": "WhitespaceSplit"}] if piece.get("whitespace_match") == "any_unicode" else []
    return [*words, metaspace, *splitters[splits:]]
