"""Fine-tuning records as text, with the stretches of it that count in the loss."""

import json
import re
from collections.abc import Callable, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from megadeep.data.tokenizer.chat import CLOSES, OPENS, ChatTemplate, without_marks
from megadeep.errors import UserError

CHAT_KEYS = ("messages",)
COMPLETION_KEYS = ("prompt", "completion")

Message = dict[str, Any]
_MARKS = re.compile(f"[{OPENS}{CLOSES}]")
_PROBE = "\ufdd2"  # no character either


class Example(NamedTuple):
    text: str
    counted: list[tuple[int, int]]
    """Ascending stretches of characters."""
    contents: list[str] | None = None
    """Of a chat's messages, without the template's markers. None for a prompt and its completion."""


def example_of(record: Mapping[str, Any], template: ChatTemplate | None) -> Example:
    """It raises ValueError for a bad record."""
    if record.get("messages") is not None:
        return _chat(messages_in(record, "messages"), 0, record.get("tools"), template)
    prompt, completion = map(record.get, COMPLETION_KEYS)
    if isinstance(prompt, list):
        before = messages_in(record, "prompt")
        return _chat(before + messages_in(record, "completion"), len(before), record.get("tools"), template)
    if not isinstance(prompt, str) or not isinstance(completion, str):
        raise ValueError("an example needs 'messages', or text under both 'prompt' and 'completion'")
    return Example(_sound(prompt + completion), [(len(prompt), len(prompt + completion))])


def messages_in(record: Mapping[str, Any], key: str) -> list[Message]:
    if not isinstance(listed := record.get(key), list) or not all(isinstance(each, dict) for each in listed):
        raise ValueError(f"{key!r} is not a list of {{role, content}}")
    messages = []
    for number, message in enumerate(listed, 1):
        # Parquet gives each message every field that any has.
        message = {name: value for name, value in message.items() if value is not None}
        content = message.setdefault("content", "" if message.get("tool_calls") else None)
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            texts = [part.get("text") for part in content]
            message["content"] = "".join(texts) if all(isinstance(text, str) for text in texts) else None
        if not isinstance(message.get("role"), str) or not isinstance(message["content"], str):
            raise ValueError(f"message {number} of {key!r} needs a 'role', and text as its 'content'")
        if message["role"] != "assistant" == message["role"].strip().lower():
            raise ValueError(
                f"message {number} of {key!r} has the role {message['role']!r}; write 'assistant'"
            )
        if _MARKS.search(message["content"]):
            raise ValueError(f"message {number} of {key!r} holds U+FDD0 or U+FDD1, which are no characters")
        messages.append(message)
    return messages


def _chat(messages: list[Message], first: int, tools: Any, template: ChatTemplate | None) -> Example:
    """The assistant's turns from message `first` on count."""
    if template is None:
        raise UserError(
            "the data holds chats, but the tokenizer has no chat template; give one as a Jinja file, "
            "with --chat-template (data.chat_template in training)"
        )
    turns = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    if not turns or turns[-1] < first:
        raise ValueError("no message has the role 'assistant', so there is nothing to learn")
    tools = json.loads(tools or "null") if isinstance(tools, str) else tools
    pieces = _MARKS.split(_sound(template.render(messages, tools)))
    text, contents = "".join(pieces), [message["content"] for message in messages]
    if len(pieces) == 2 * len(turns) + 1:  # The template marks them itself.
        ends = [len("".join(pieces[: count + 1])) for count in range(len(pieces))]
        marked = zip(turns, ends[0::2], ends[1::2], strict=False)
        return Example(text, [(start, stop) for turn, start, stop in marked if turn >= first], contents)

    def render(listed: list[Message], prompting: bool = False) -> str:
        return without_marks(template.render(listed, tools, prompting))

    return Example(text, [_turn(text, messages, turn, render) for turn in turns if turn >= first], contents)


def _turn(text: str, messages: list[Message], turn: int, render: Callable[..., str]) -> tuple[int, int]:
    """Where a turn lies in the whole chat's text: without its header, and with its close.

    A template may write a turn differently when it is the last, or move the system's text about. So the
    content is found as what changes when another takes its place.
    """
    earlier, message, later = messages[:turn], messages[turn], messages[turn + 1 :]
    other = message | {"content": _PROBE}
    probed = render([*earlier, other, *later])
    if (
        message.get("tool_calls")
        and render([*earlier, {"role": "assistant", "content": message["content"]}, *later]) == text
    ):
        raise ValueError(f"the chat template leaves out the tool_calls of message {turn + 1}")
    if _PROBE not in probed and not message.get("tool_calls"):
        raise ValueError(f"the chat template leaves out the content of message {turn + 1}")
    start, stop = _shared(text, probed), len(text) - _shared(text[::-1], probed[::-1])
    # What the model would write after the opening of its turn counts too, such as an empty reasoning.
    opened, through = render(earlier, prompting=True) if earlier else "", render([*earlier, message])
    if earlier and text.startswith(opened) and (_PROBE not in probed or opened != render(earlier)):
        start = min(start, len(opened))
    if text.startswith(through):
        return start, len(through)
    if _PROBE not in probed:
        raise ValueError(f"message {turn + 1} cannot be found in what the chat template makes of the chat")
    return start, stop + _shared(text[stop:], render([*earlier, other]).rpartition(_PROBE)[2])


def _shared(text: str, start: str) -> int:
    return len(start) if text.startswith(start) else len(commonprefix([text, start]))  # noqa: RUF071


def _sound(text: str) -> str:
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"it holds the escape {half[0]!a}, which is half of a surrogate pair")
    return text
