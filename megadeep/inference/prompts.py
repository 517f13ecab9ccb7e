"""What `megadeep generate` is given, and its token ids."""

from collections.abc import Callable
from typing import Any, NamedTuple

from megadeep.data.examples.records import Chat, chat_in
from megadeep.data.examples.rendering import ChatRenderer
from megadeep.data.text.decoding import read_text
from megadeep.data.text.files import InputFile, plain_suffix
from megadeep.data.text.records import BadRecord, whole_records
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec

MAX_FILE_BYTES = 2**26

Prompt = str | Chat


class Start(NamedTuple):
    """The decoder's first input, and the encoder's."""

    ids: list[int]
    source: list[int] | None = None


def read_prompts(path: str) -> list[Prompt]:
    """Reads prompts: one from each non-blank line of text, or each JSONL record's `prompt` or `messages`."""
    if plain_suffix(path) not in (".jsonl", ".ndjson", ".json"):
        prompts: list[Prompt] = [line for line in read_text(path, MAX_FILE_BYTES).split("\n") if line.strip()]
    else:
        prompts = []
        for found in whole_records(InputFile(path, "jsonl", 0), None, lambda _: None, _in_record):
            if isinstance(found, BadRecord):
                raise UserError(str(found))
            prompts.append(found[0])
    if not prompts:
        raise UserError(f"{path} holds no prompt")
    return prompts


def _in_record(record: dict[str, Any]) -> tuple[Prompt]:
    if isinstance(record.get("prompt"), str):
        return (record["prompt"],)
    chat = chat_in({key: value for key, value in record.items() if key not in ("completion", "output")})
    if chat is None or not chat.messages:
        raise ValueError("a record needs 'prompt' or 'messages'")
    return (chat,)


def start_of(prompt: Prompt, tokenizer: Tokenizer, spec: ModelSpec, warn: Callable[[str], None]) -> Start:
    end, most, translates = spec.vocabulary.end_id, spec.context, bool(spec.config.encoder_layers)
    text = prompt if isinstance(prompt, str) else _rendered(prompt, tokenizer)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the prompt is not valid UTF-8") from None
    if isinstance(prompt, str):
        encoded = tokenizer.encode([text])[0]
        ids = (encoded if translates else tokenizer.with_start(encoded)).tolist()
    else:
        ids = tokenizer.encode_chats([text])[0].tolist()
    if not ids and (translates or end is None):
        raise UserError("the prompt is empty, and this model needs some text to start from")
    if not translates:
        if len(ids) > most:
            warn(f"the prompt {text[:20]!r}… has {len(ids):,} tokens; the model reads only the last {most:,}")
        return Start(ids[-most:] or [end])
    if len(ids) >= most:
        raise UserError(f"the prompt has {len(ids):,} tokens, and the model translates at most {most - 1:,}")
    assert end is not None
    return Start([end], [*ids, end])


def _rendered(chat: Chat, tokenizer: Tokenizer) -> str:
    if (template := tokenizer.record.chat) is None:
        raise UserError("this checkpoint has no chat template, so it takes plain prompts only")
    try:
        return ChatRenderer(template).prompt(chat)
    except ValueError as error:
        raise UserError(str(error)) from None
