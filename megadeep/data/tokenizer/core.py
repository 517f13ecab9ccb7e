"""Text to ids and back, and the record that says which tokenizer did it."""

import copy
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import tokenizers
import xxhash

from megadeep.config.data import BYTE_TOKENIZER
from megadeep.data.batch import Tokens
from megadeep.data.tokenizer.chat import ChatTemplate, without_marks
from megadeep.data.tokenizer.formats import (
    END_TOKEN_KEY,
    START_TOKEN_KEY,
    in_first_format,
    with_model_keys,
    without_special_pieces,
)
from megadeep.errors import UserError

OLD_LIBRARY = tokenizers.__version__.startswith("0.")  # It is slower, but `transformers` 5 insists on it.

# Tells apart tokenizers that share a vocabulary but normalise or split text differently.
# Changing it changes every fingerprint on record.
_PROBE_TEXT = "The fox's 1234567 ÉCLAIRS, cafe\u0301 \ufb01n  x_y=f(z);\n\n\tЖизнь 你好 🙂 end. "
# By spelling alone, so that two tokenizers with one fingerprint pad and mask with the same ids.
_USUAL_PAD_TOKENS = ("<pad>", "[PAD]", "<PAD>", "<|pad|>", "<|padding|>")
_USUAL_MASK_TOKENS = ("<mask>", "[MASK]", "<MASK>", "<|mask|>")


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    fingerprint: str
    """A hash of the tokenizer's content, which does not depend on its name, path or file format."""
    vocab_size: int
    """The largest id plus one."""
    end_id: int | None
    """None if the tokenizer names no end token, or is unknown."""
    definition: str | None = field(default=None, repr=False)
    """The text of tokenizer.json. None for the byte tokenizer and an unknown one."""
    chat_template: str | None = field(default=None, repr=False, compare=False)
    special_tokens: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The special tokens by role, such as `bos_token`, as a Hugging Face folder names them."""
    named_templates: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The chat templates besides the default one, such as `tool_use`."""
    start_id: int | None = None
    """The token that the tokenizer puts before each text, if there is one."""

    @property
    def templates(self) -> dict[str, str]:
        return ({"default": self.chat_template} if self.chat_template else {}) | self.named_templates

    @property
    def chat(self) -> ChatTemplate | None:
        return ChatTemplate(self.templates, self.special_tokens) if self.templates else None

    def with_templates(self, templates: dict[str, str]) -> "TokenizerRecord":
        named = {name: source for name, source in templates.items() if name != "default"}
        return replace(self, chat_template=templates.get("default"), named_templates=named)

    def chatting_as(self, other: "TokenizerRecord") -> "TokenizerRecord":
        """Returns this record with `other`'s chat templates, and the special tokens that they name."""
        kept = self.templates if self.chat_template == other.chat_template else {}
        tokens = self.special_tokens | other.special_tokens
        return replace(self.with_templates(kept | other.templates), special_tokens=tokens)

    def to_json(self) -> dict[str, Any]:
        always = {name: getattr(self, name) for name in ("name", "fingerprint", "vocab_size", "end_id")}
        rest = ("start_id", "chat_template", "named_templates", "special_tokens")
        return always | {name: value for name in rest if (value := getattr(self, name)) not in (None, {})}

    @classmethod
    def unknown(cls, vocab_size: int) -> "TokenizerRecord":
        """Returns the record for token ids whose tokenizer is not known."""
        return cls("unknown", "unknown", vocab_size, None)


def token_name(token: int | None) -> str:
    return "no token" if token is None else f"id {token}"


class Tokenizer(ABC):
    record: TokenizerRecord
    pad_id: int | None
    mask_id: int | None

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """The ids of each text, with no special token added and nothing padded or cut."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with special tokens spelt out."""

    @abstractmethod
    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary writes it."""

    @abstractmethod
    def byte_length(self, token_id: int) -> int:
        """The bytes of UTF-8 text that the token stands for; none for a special one."""

    def encode_chats(self, texts: Sequence[str]) -> list[Tokens]:
        """As `encode`, but the end token that a template spells out always becomes its id."""
        return self.encode(texts)

    @property
    def starts_documents(self) -> bool:
        """Whether documents get a start token. If that is also the end token, the previous end serves."""
        return self.record.start_id not in (None, self.record.end_id)

    def with_start(self, ids: Tokens) -> Tokens:
        """A text's ids after the start token, unless there is none or the text has spelt it out."""
        if (start := self.record.start_id) is None or (len(ids) and ids.item(0) == start):
            return ids
        return np.concatenate([[start], ids], dtype=np.int64, casting="unsafe")

    def standalone_definition(self) -> str | None:
        """A tokenizer.json that needs no other file to say how documents start and end."""
        markers = {END_TOKEN_KEY: self.record.end_id, START_TOKEN_KEY: self.record.start_id}
        spelt = {key: self.spelling(token) for key, token in markers.items() if token is not None}
        return self.record.definition and with_model_keys(self.record.definition, spelt)

    def turn_end_id(self) -> int | None:
        """The special token with which the chat template closes an assistant's turn, if there is one."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Answer"}]
        try:
            text = without_marks(self.record.chat.render(chat)) if self.record.chat else ""
        except ValueError:
            return None
        closing = self.encode_chats([text.rpartition("Answer")[2].strip()])[0].tolist()
        return next((token for token in closing if not self.byte_length(token)), None)

    def with_special_as_text(self) -> "Tokenizer":
        """The same tokenizer, but one that encodes a spelt-out special token like any other text."""
        return self

    def count_special(self, texts: Sequence[str], encoded: Sequence[Tokens]) -> Counter[str]:
        """The special tokens that were spelt out in `texts`, and became their ids in `encoded`."""
        return Counter()


class ByteTokenizer(Tokenizer):
    END_ID = 256
    PAD_ID = 257
    MASK_ID = 258
    _PIECES = (*(bytes([byte]) for byte in range(256)), b"<|end|>", b"<|pad|>", b"<|mask|>")

    record = TokenizerRecord(BYTE_TOKENIZER, BYTE_TOKENIZER, len(_PIECES), END_ID)
    pad_id = PAD_ID
    mask_id = MASK_ID

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_chats(self, texts: Sequence[str]) -> list[Tokens]:
        # UTF-8 never holds the byte 255.
        marked = (text.encode().replace(self._PIECES[self.END_ID], b"\xff") for text in texts)
        return [(ids := np.frombuffer(text, np.uint8).astype(np.int64)) + (ids == 255) for text in marked]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._PIECES[token_id] for token_id in ids).decode(errors="replace")

    def spelling(self, token_id: int) -> str:
        return f"<0x{token_id:02X}>" if token_id < self.END_ID else self._PIECES[token_id].decode()

    def byte_length(self, token_id: int) -> int:
        return int(token_id < self.END_ID)


class LibraryTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library."""

    def __init__(self, name: str, definition: dict[str, Any], end_tokens: Sequence[str]) -> None:
        """The end token is the first of `end_tokens` that is special, or else the first in the vocabulary."""
        definition = definition | {"padding": None, "truncation": None}
        if definition["model"].get("dropout"):
            # BPE dropout would give other ids on every rank and every run.
            definition["model"] = definition["model"] | {"dropout": None}
        editable, self._compiled = _built(definition)
        self._special_as_text = False
        definition = json.loads(editable.to_str())

        vocab = self._compiled.get_vocab()
        added = self._compiled.get_added_tokens_decoder() if OLD_LIBRARY else self._compiled.added_tokens
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        special = {added[token_id].content for token_id in self.special_ids}
        self._unknown_id = definition["model"].get("unk_id", vocab.get(definition["model"].get("unk_token")))
        end_tokens = sorted(end_tokens, key=lambda token: token not in special)
        content = [sorted(vocab.items()), definition["model"].get("merges"), self._encode_probe()]
        self.record = TokenizerRecord(
            name=name,
            fingerprint=xxhash.xxh3_128_hexdigest(json.dumps(content).encode()),
            vocab_size=max(vocab.values(), default=-1) + 1,
            end_id=next((vocab[token] for token in end_tokens if token in vocab), None),
            definition=editable.to_str(),
        )
        bounds = [-1, *sorted(self.special_ids), self.record.vocab_size]
        self._widest_ordinary_range = max(pairwise(bounds), key=lambda pair: pair[1] - pair[0])
        self.pad_id = next((vocab[token] for token in _USUAL_PAD_TOKENS if token in vocab), None)
        self.mask_id = next((vocab[token] for token in _USUAL_MASK_TOKENS if token in vocab), None)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        try:
            if OLD_LIBRARY:
                encodings = self._compiled.encode_batch_fast(texts, add_special_tokens=False)
                return [np.array(encoding.ids, np.int64) for encoding in encodings]
            encodings = self._compiled.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=self._special_as_text
            )
        except Exception as error:
            raise UserError(f"the tokenizer cannot encode some of the text: {error}") from None
        return cast(list[Tokens], [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    def id_of(self, spelling: str) -> int | None:
        return self._compiled.token_to_id(spelling)

    def framing(self) -> tuple[list[int], list[int]]:
        """The ids that its own post-processor would put before and after a text."""
        text = self.decode([self._widest_ordinary_range[1] - 1])
        try:
            bare, framed = (self._compiled.encode(text, add_special_tokens=add).ids for add in (False, True))
        except Exception:  # A closed vocabulary with no unknown token.
            return [], []
        at = next((at for at in range(len(framed)) if bare and framed[at : at + len(bare)] == bare), None)
        return ([], []) if at is None else (framed[:at], framed[at + len(bare) :])

    def with_special_as_text(self) -> Tokenizer:
        other = copy.copy(self)
        _, other._compiled = _built(without_special_pieces(json.loads(self.record.definition or "")))
        other._special_as_text = True
        if OLD_LIBRARY:
            other._compiled.encode_special_tokens = True
        return other

    def count_special(self, texts: Sequence[str], encoded: Sequence[Tokens]) -> Counter[str]:
        if self._special_as_text or not encoded:
            return Counter()
        ids, (below, above) = np.concatenate(encoded), self._widest_ordinary_range
        ids = ids[(ids < below + 1) | (ids >= above)]  # Much faster than looking every id up.
        counts = Counter(ids[np.isin(ids, list(self.special_ids))].tolist())
        if self._unknown_id in counts:  # Most stand for a character that the vocabulary lacks.
            counts[self._unknown_id] = sum(text.count(self.spelling(self._unknown_id)) for text in texts)
        return Counter({self.spelling(token_id): count for token_id, count in counts.items() if count})

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(ids, skip_special_tokens=False)

    def spelling(self, token_id: int) -> str:
        return self._compiled.id_to_token(token_id) or ""

    def byte_length(self, token_id: int) -> int:
        if token_id in self.special_ids or not (spelling := self.spelling(token_id)):
            return 0
        # Twice, because decoders treat the space before a text's first word specially.
        once, twice = self.decode([token_id]), self.decode([token_id] * 2)
        if "\ufffd" in once and "\ufffd" not in spelling:  # Part of a character.
            return 1 if spelling.startswith("<0x") else len(spelling)
        return len(twice.encode()) - len(once.encode())

    def _encode_probe(self) -> list[int] | None:
        try:
            return self.encode([_PROBE_TEXT])[0].tolist()
        except UserError:  # A closed vocabulary with no unknown token.
            return None


def _built(definition: dict[str, Any]) -> tuple[Any, Any]:
    """The library's tokenizer in the form that it saves, and in the form that encodes."""
    try:
        editable = tokenizers.Tokenizer.from_str(
            json.dumps(in_first_format(definition) if OLD_LIBRARY else definition)
        )
    except Exception as error:  # The old library raises nothing narrower.
        raise ValueError(str(error)) from None
    return editable, editable if OLD_LIBRARY else editable.compile()
