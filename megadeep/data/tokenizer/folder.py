"""Reads the files beside a Hugging Face folder's tokenizer.json, in the way that `transformers` 5 does.

`transformers` itself cannot be a dependency: it would replace `tokenizers` 1 by a far slower version.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from megadeep.data.text.decoding import read_object, read_text
from megadeep.data.tokenizer.formats import BYTE_LEVEL, Part, special_token
from megadeep.errors import UserError

MAX_TEMPLATE_BYTES = 2**20
_NAMED_TEMPLATES = "additional_chat_templates"
FILES = [
    *("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("chat_template.jinja", f"{_NAMED_TEMPLATES}/*.jinja"),
]
"""Every file of a folder that may affect its tokenizer."""
_UNNAMED_TOKENS = ("additional_special_tokens", "extra_special_tokens")

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The tokenizer class of each importable model. These take only the vocabulary and the merges from the files.
_CLASS_OF_MODEL = {
    None: None,
    "llama": None,
    "gpt2": "GPT2",
    "opt": "GPT2",
    "qwen2": "Qwen2",
    "qwen3": "Qwen2",
}
_USUAL_TOKENS = {
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = self._object("tokenizer_config.json")

    @cached_property
    def named_class(self) -> str | None:
        """The tokenizer class that the folder names, without its suffixes `Tokenizer` and `Fast`."""
        named = self.settings.get("tokenizer_class") or self._object("config.json").get("tokenizer_class")
        return str(named).removesuffix("Fast").removesuffix("Tokenizer") if named else None

    def templates(self) -> dict[str, str]:
        """Returns the chat templates by name. Any .jinja files replace those of tokenizer_config.json."""
        files = {file.stem: file for file in sorted((self.path / _NAMED_TEMPLATES).glob("*.jinja"))}
        if (default := self.path / "chat_template.jinja").exists():
            files["default"] = default
        if files:
            return {name: read_text(str(file), MAX_TEMPLATE_BYTES) for name, file in files.items()}
        listed = self.settings.get("chat_template")
        if isinstance(listed, list):
            listed = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
        named = listed if isinstance(listed, dict) else {"default": listed}
        return {str(name): source for name, source in named.items() if source and isinstance(source, str)}

    def applied(self, definition: Part) -> tuple[Part, dict[str, str]]:
        """The definition with its class's rules and all added tokens, and the special tokens by role."""
        kind = self._rebuilding_class(definition)
        try:
            named, unnamed = self._special_tokens(_USUAL_TOKENS.get(kind or "", {}))
            added = self._added_tokens(definition, [*named.values(), *unnamed])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"the added or special tokens in {self.path} are damaged: {error!r}") from None
        rules = self._rules(kind, definition["model"]) if kind else {}
        roles = {role: token["content"] for role, token in named.items()}
        return definition | rules | {"added_tokens": added}, roles

    def _rebuilding_class(self, definition: Part) -> str | None:
        model_type = self._object("config.json").get("model_type")
        if model_type not in list(_CLASS_OF_MODEL) or definition.get("version") == "2.0":
            return None
        kind = "Qwen2" if model_type == "qwen2" else self.named_class or _CLASS_OF_MODEL[model_type]
        of_bytes = "ByteLevel" in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
        fits = kind in _USUAL_TOKENS and "merges" in definition["model"] and of_bytes != (kind == "Llama")
        return kind if fits else None

    def _rules(self, kind: str, model: Part) -> Part:
        model = {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]}
        spaced = self.settings.get("add_prefix_space")
        if kind == "Llama":
            scheme = "never" if spaced is False else "always" if self.settings.get("legacy") else "first"
            spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            model |= {"byte_fallback": True, "fuse_unk": True}
            return {"model": model, "normalizer": None, "pre_tokenizer": spaces}
        level = BYTE_LEVEL | {"add_prefix_space": bool(spaced)}
        if kind == "GPT2":
            return {"model": model, "normalizer": None, "pre_tokenizer": level | {"use_regex": True}}
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        splitters = {"type": "Sequence", "pretokenizers": [words, level]}
        return {"model": model, "normalizer": {"type": "NFC"}, "pre_tokenizer": splitters}

    def _special_tokens(self, usual: dict[str, str]) -> tuple[dict[str, Part], list[Part]]:
        """Returns the special tokens that have a role, and those that have none.

        special_tokens_map.json is ignored if tokenizer_config.json lists the added tokens.
        """
        older = {} if "added_tokens_decoder" in self.settings else self._object("special_tokens_map.json")
        settings = dict.fromkeys(_ROLES) | usual | self.settings | older
        named = {key: value for key, value in settings.items() if key.endswith("_token")}
        unnamed = []
        for listed in (settings.get(key) or [] for key in _UNNAMED_TOKENS):
            named |= listed if isinstance(listed, dict) else {}
            unnamed += listed if isinstance(listed, list) else []
        roles = {role: _entry(token) for role, token in named.items() if token and type(token) in (str, dict)}
        return roles, list(map(_entry, unnamed))

    def _added_tokens(self, definition: Part, special: list[Part]) -> list[Part]:
        own = {token["content"]: token for token in definition.get("added_tokens") or []}
        if "added_tokens_decoder" in self.settings:
            by_id = sorted(self.settings["added_tokens_decoder"].items(), key=lambda each: int(each[0]))
            listed = [_entry(token, special=False) for _, token in by_id]
        else:
            older, marks = self._object("added_tokens.json"), {token["content"] for token in special}
            texts = sorted(older.keys() - own.keys(), key=older.__getitem__)
            listed = [_entry(text, special=text in marks) for text in texts]
        known = own.keys() | {token["content"] for token in listed}
        vocab = definition["model"].get("vocab") or {}
        ids = vocab if isinstance(vocab, dict) else {piece: at for at, (piece, _) in enumerate(vocab)}
        ids = ids | {text: token["id"] for text, token in own.items()}
        following = max(ids.values(), default=-1) + 1
        for token in (*listed, *(each for each in special if each["content"] not in known)):
            if (text := token["content"]) not in ids:  # It gets the next id, whatever the list says.
                ids[text], following = following, following + 1
            own[text] = own.get(text, {}) | token | {"id": ids[text]}
        return sorted(own.values(), key=lambda token: token["id"])

    def _object(self, name: str) -> dict[str, Any]:
        return read_object(self.path / name) if (self.path / name).is_file() else {}


def _entry(token: str | Part, special: bool = True) -> Part:
    """Returns a token in the form in which tokenizer.json lists an added token."""
    given = {"content": token} if isinstance(token, str) else token
    special = special or bool(given.get("special"))
    flags = {"normalized": not special} | {flag: bool(given[flag]) for flag in _FLAGS if flag in given}
    return special_token(str(given["content"]), 0) | flags | {"special": special}
