"""Reads each supported form of fine-tuning record into a `Chat` or a `Completion`."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from megadeep.data.tokenizer.chat import CLOSES, OPENS

Json = dict[str, Any]

_CHAT_KEYS = ("messages", "conversations", "conversation")
EXAMPLE_KEYS = (*((key,) for key in _CHAT_KEYS), ("prompt", "completion"), ("instruction", "output"))
"""A record that has one of these sets of keys is an example."""
FORMS = (
    "'messages', ShareGPT's 'conversations', Alpaca's 'instruction' and 'output', or text under both "
    "'prompt' and 'completion'"
)

USUAL_ROLES = ("system", "user", "assistant", "tool")

_ROLES = {role: role for role in USUAL_ROLES} | {"human": "user", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model"), "assistant")
_SHAREGPT_ROLES = _ROLES | {"function_call": "assistant", "observation": "tool", "function_response": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    """Each message has a `role`, and text as its `content`. A call's arguments are an object."""

    messages: list[Json]
    tools: list[Json] | None = None
    options: Json | None = None
    """Further variables for the template, such as `enable_thinking`."""


def example_in(record: Json) -> Chat | Completion:
    """Parses a record, and removes the fields that it reads from it. Raises ValueError for a bad record."""
    if (chat := chat_in(record)) is None:
        prompt, completion = record.pop("prompt", None), record.pop("completion", None)
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise ValueError(f"an example needs {FORMS}")
        return Completion(prompt, completion)
    if all(message["role"] != "assistant" for message in chat.messages):
        raise ValueError("no message has the role 'assistant', so there is nothing to learn")
    return chat


def chat_in(record: Json) -> Chat | None:
    """Parses a chat as `example_in` does, or returns None if the record holds no chat."""
    present = _present(record)
    if key := next((key for key in _CHAT_KEYS if key in present), None):
        messages = _messages(record.pop(key), key)
    elif isinstance(present.get("prompt"), list):
        messages = [each | {"weight": 0} for each in _messages(record.pop("prompt"), "prompt")]
        if isinstance(completion := record.pop("completion", None), str):
            completion = {"role": "assistant", "content": completion}
        messages += _messages(completion or [], "completion")
    elif "instruction" in present and "completion" not in present:
        messages = _alpaca(record)
    else:
        return None
    system = _text(record, "system") or _text(record, "system_prompt")
    if system and system not in (each["content"] for each in messages[:1]):
        messages.insert(0, {"role": "system", "content": system})
    listed = {name: _parsed(record.pop(name, None)) or [] for name in ("tools", "functions")}
    tools = _objects(listed["tools"] or listed["functions"], "'tools'")
    if key != "messages" or not listed["tools"]:  # Those forms list bare functions.
        tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    if not isinstance(options := _parsed(record.pop("chat_template_kwargs", None)) or {}, dict):
        raise ValueError("'chat_template_kwargs' is not an object")
    return Chat(messages, tools or None, options)


def _alpaca(record: Json) -> list[Json]:
    history = record.pop("history", None) or []
    if not isinstance(history, list) or not all(isinstance(two, list) and len(two) == 2 for two in history):
        raise ValueError("'history' is not a list of [question, answer]")
    question = "\n".join(filter(None, [_text(record, key) for key in ("instruction", "input", "context")]))
    texts = [*(text for two in history for text in two), question]
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    if record.get("output") is not None:
        answer = {"role": "assistant", "content": _text(record, "output")}
        turns.append(answer | {key: _text(record, key) for key in _REASONING_KEYS})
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
    if reasoning:  # Templates read either name.
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    if content is None and role == "assistant" and (calls or reasoning or "function_calls" in message):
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
    return isinstance(part.get("text"), str) and part.get("type") in _TEXT_PARTS


def _call(call: Json) -> Json:
    """Puts a tool call in OpenAI's form, but with its arguments as an object, as templates expect."""
    call = _present(call)
    flat = {key: call.pop(key) for key in ("name", *_ARGUMENT_KEYS) if key in call}
    function = _parsed(call.get("function")) or flat
    if not isinstance(function, dict) or not (isinstance(name := function.get("name"), str) and name.strip()):
        raise ValueError("a tool call needs a 'name'")
    others = (_present(function).keys() | call.keys()) - {"name", "id", "type", "index", "function"}
    key = next((key for key in _ARGUMENT_KEYS if key in others), "")
    if not key and others:
        raise ValueError(f"its call of {name!r} has {min(others)!r}, but no 'arguments'")
    if not isinstance(arguments := _parsed(function.get(key) or {}), dict):
        raise ValueError(f"the arguments of its call of {name!r} are not a JSON object")
    function = {each: value for each, value in function.items() if each not in _ARGUMENT_KEYS[1:]}
    return call | {"type": "function", "function": function | {"arguments": arguments}}


def _objects(value: Any, name: str) -> list[Json]:
    """A list of objects, or a single one. The list, and each object, may be stored as JSON text."""
    listed = [value] if isinstance(value := _parsed(value), dict) else value
    objects: list[Any] = list(map(_parsed, listed)) if isinstance(listed, list) else [None]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError(f"{name} is not a list of objects")
    return objects


def _parsed(value: Any) -> Any:
    """Parses JSON text. Anything else is returned as it is, for the caller to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(holder: Json, key: str) -> str:
    """Removes a text field from `holder` and returns it. An absent field gives an empty text."""
    if not isinstance(text := holder.pop(key, None), str | None):
        raise ValueError(f"{key!r} is not text")
    return text or ""


def _present(holder: Mapping[str, Any]) -> Json:
    """Drops null fields. A record that was stored in a table has a null for each field that it lacks."""
    return {key: value for key, value in holder.items() if value is not None}
