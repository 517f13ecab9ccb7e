"""The forms in which fine-tuning records are stored, each read into the one form that the rest works on."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from megadeep.data.tokenizer.chat import CLOSES, OPENS

Json = dict[str, Any]

_CHAT_KEYS = ("messages", "conversations", "conversation")
EXAMPLE_KEYS = (*((key,) for key in _CHAT_KEYS), ("prompt", "completion"), ("instruction", "output"))
"""A record that has one of these sets of keys is an example."""

USUAL_ROLES = ("system", "user", "assistant", "tool")

_ROLES = {role: role for role in USUAL_ROLES} | {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model"), "assistant")
_SHAREGPT_ROLES = _ROLES | {"function_call": "assistant", "observation": "tool", "function_response": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    """Each message has a `role`, and text as its `content`. A call's arguments are an object."""

    messages: list[Json]
    tools: list[Json] | None = None


def example_in(record: Mapping[str, Any]) -> Chat | Completion:
    """It raises ValueError for a bad record."""
    prompt, completion = record.get("prompt"), record.get("completion")
    if (chat := chat_in(record)) is None:
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise ValueError(
                "an example needs 'messages', ShareGPT's 'conversations', Alpaca's 'instruction' and "
                "'output', or text under both 'prompt' and 'completion'"
            )
        return Completion(prompt, completion)
    if all(message["role"] != "assistant" for message in chat.messages):
        raise ValueError("no message has the role 'assistant', so there is nothing to learn")
    return chat


def chat_in(record: Mapping[str, Any]) -> Chat | None:
    """None if the record holds no chat. It raises ValueError for a bad one."""
    record = _present(record)
    if key := next((key for key in _CHAT_KEYS if key in record), None):
        messages = _messages(record[key], key)
    elif isinstance(record.get("prompt"), list):
        messages = [each | {"weight": 0} for each in _messages(record["prompt"], "prompt")]
        messages += _messages(record.get("completion", []), "completion")
    elif "instruction" in record and "completion" not in record:
        messages = _alpaca(record)
    else:
        return None
    if (system := _text(record, "system")) and system not in (each["content"] for each in messages[:1]):
        messages.insert(0, {"role": "system", "content": system})
    tools = _objects(record.get("tools") or record.get("functions") or [], "'tools'")
    return Chat(messages, tools or None)


def _alpaca(record: Json) -> list[Json]:
    history = record.get("history", [])
    if not isinstance(history, list) or not all(isinstance(two, list) and len(two) == 2 for two in history):
        raise ValueError("'history' is not a list of [question, answer]")
    question = "\n".join(filter(None, (_text(record, "instruction"), _text(record, "input"))))
    texts = [*(text for two in history for text in two), question]
    texts += [_text(record, "output")] if "output" in record else []
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return _messages(turns, "history")


def _messages(listed: Any, key: str) -> list[Json]:
    messages = []
    for number, stored in enumerate(_objects(listed, repr(key)), 1):
        try:
            messages.append(_message(_present(stored)))
        except ValueError as error:
            raise ValueError(f"message {number} of {key!r}: {error}") from None
    return messages


def _message(message: Json) -> Json:
    roles, key = (_ROLES, "role") if "role" in message else (_SHAREGPT_ROLES, "from")
    if not isinstance(role := message.pop(key, None), str):
        raise ValueError("it needs a 'role'")
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None) or []
    if (key, role) == ("from", "function_call"):
        content, calls = None, content
    role = roles.get(unicodedata.normalize("NFKC", role).strip(" \t\n.:").lower(), role)
    calls = _objects(calls, "'tool_calls'")
    if isinstance(content, str) and (OPENS in content or CLOSES in content):
        raise ValueError("it holds U+FDD0 or U+FDD1, which are no characters")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"its 'weight' is {message['weight']!r}, not 0 or 1")
    reasoning = next(filter(None, [_text(message, key) for key in _REASONING_KEYS]), None)
    message = {key: value for key, value in message.items() if key not in _REASONING_KEYS}
    if reasoning:  # Templates read either name.
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    if content is None and role == "assistant" and (calls or reasoning):
        content = ""
    return {"role": role, "content": _content(content, role)} | message


def _content(content: Any, role: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and _is_text(part) for part in content):
        return "".join(part["text"] for part in content)
    if role == "tool" and content is not None and not isinstance(content, str):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise ValueError("it needs text as its 'content'")
    return content


def _is_text(part: Json) -> bool:
    return isinstance(part.get("text"), str) and _present(part).keys() <= {"type", "text", "cache_control"}


def _call(call: Json) -> Json:
    """As OpenAI's API has it, but for the arguments, which templates take as an object."""
    call = _present(call)
    function = _parsed(call.get("function")) or {key: call.pop(key, None) for key in ("name", "arguments")}
    if not isinstance(function, dict) or not (isinstance(name := function.get("name"), str) and name.strip()):
        raise ValueError("a tool call needs a 'name'")
    if not isinstance(arguments := _parsed(function.get("arguments") or {}), dict):
        raise ValueError(f"the arguments of its call of {name!r} are not a JSON object")
    return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments}}


def _objects(value: Any, name: str) -> list[Json]:
    """A list of objects, or a single one. The list, and each object, may be stored as JSON text."""
    listed = [value] if isinstance(value := _parsed(value), dict) else value
    objects: list[Any] = list(map(_parsed, listed)) if isinstance(listed, list) else [None]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError(f"{name} is not a list of objects")
    return objects


def _parsed(value: Any) -> Any:
    """Text that is not JSON stays as it is, for the caller to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(holder: Json, key: str) -> str:
    if not isinstance(text := holder.get(key, ""), str):
        raise ValueError(f"{key!r} is not text")
    return text


def _present(holder: Mapping[str, Any]) -> Json:
    """Whatever has passed through a table has, as null, each field that its neighbours have."""
    return {key: value for key, value in holder.items() if value is not None}
