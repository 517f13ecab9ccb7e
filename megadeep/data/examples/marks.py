"""Finds where a template puts each part of a chat.

A template is any program, so the chat is rendered a second time with numbered marks around each part. Where
the marks come out tells whether the part was written, and where.
"""

import re
from typing import NamedTuple

from megadeep.data.examples.records import Chat, Json
from megadeep.data.tokenizer.chat import CLOSES, OPENS

# No letter, so that a change of case spares it, and nothing that JSON or HTML escapes. It sorts before
# letters and digits, so that marked keys keep their order.
_MARK = "!7310946285:{}!"
_MARK_OR_BLOCK = re.compile(_MARK.format(r"(\d+)") + f"|[{OPENS}{CLOSES}]")
# Templates look for a text that is one element, such as <tool_response>…</tool_response>.
_ELEMENT = re.compile(r"(<(\w+)>)(.+)(</\2>)", re.DOTALL)
_THINK, _END_THINK = "<think>", "</think>"

STUB = _MARK.format(0) + _MARK.format(1)
"""A placeholder for a text whose position matters, but whose content does not."""


class Part(NamedTuple):
    message: int | None
    """None for a part of the tools."""
    name: str
    text: str
    """What lies between its marks."""

    def __str__(self) -> str:
        return self.name if self.message is None else f"{self.name} of message {self.message + 1}"


class Found(NamedTuple):
    """Where a part lies in the text without marks."""

    part: int
    start: int
    stop: int


class Traced(NamedTuple):
    text: str
    """Without marks."""
    found: list[Found]
    """The parts in the order of the text. A truncated part is absent, and a repeated one is there twice."""
    blocks: list[tuple[int, int]]
    """The start and stop of the text that each of the template's {% generation %} blocks wrote."""


class MarkedChat:
    """A chat with its marks. `parts[n]` lies between the marks 2n and 2n + 1."""

    REASONING, INLINE_REASONING, EMPTY = "the reasoning", "the <think> block", "the empty content"

    def __init__(self, chat: Chat) -> None:
        self.parts = [Part(None, "a stub", "")]
        self.messages = [self._message(*numbered) for numbered in enumerate(chat.messages)]
        self.tools, self.options = chat.tools and list(map(self._tool, chat.tools)), chat.options

    def _message(self, number: int, message: Json) -> Json:
        role, content, marked = message["role"], message["content"], dict(message)
        if reasoning := message.get("reasoning_content"):
            around = self._around(number, self.REASONING, reasoning)
            marked |= {"reasoning_content": around, "thinking": around}
        thought = ""
        if role == "assistant" and _END_THINK in content:
            inside, _, content = content.rpartition(_END_THINK)
            opening = inside[: inside.index(_THINK) + len(_THINK)] if _opens(inside) else ""
            thought = (
                opening + self._around(number, self.INLINE_REASONING, inside[len(opening) :]) + _END_THINK
            )
        if role == "user" and not content.strip():  # The next turn is found from here.
            marked["content"] = content + self._marked(number, self.EMPTY, "")
        else:
            name = "the content" if role in ("user", "assistant") else f"the {role!r} content"
            marked["content"] = thought + self._around(number, name, content)
        if isinstance(calls := message.get("function_calls"), str):  # OLMo's, which are text already.
            marked["function_calls"] = self._around(number, "the function_calls", calls)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(number, call) for call in message["tool_calls"]]
        return marked

    def _call(self, number: int, call: Json) -> Json:
        name = call["function"]["name"]
        function = {"name": self._around(number, f"the call of {name!r} in the tool_calls", name)}
        arguments = {
            key + self._marked(number, f"the argument {key!r} in the tool_calls", ""): value
            for key, value in call["function"]["arguments"].items()
        }
        return call | {"function": call["function"] | function | {"arguments": arguments}}

    def _tool(self, tool: Json) -> Json:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"])}
        texts = {key: text for key in ("name", "description") if isinstance(text := tool.get(key), str)}
        return tool | {
            key: self._around(None, f"the {key} of the tool {tool.get('name')!r}", text)
            for key, text in texts.items()
        }

    def _around(self, message: int | None, name: str, text: str) -> str:
        """Puts marks around a text, but inside its outer white space, which templates may trim."""
        if not (core := text.strip()):
            return text
        before, _, after = text.partition(core)
        if (element := _ELEMENT.fullmatch(core)) and element[3].strip():
            inside = element[3].strip()
            opening, _, closing = element[3].partition(inside)
            before, core, after = before + element[1] + opening, inside, closing + element[4] + after
        return before + self._marked(message, name, core) + after

    def _marked(self, message: int | None, name: str, text: str) -> str:
        number = 2 * len(self.parts)
        self.parts.append(Part(message, name, text))
        return _MARK.format(number) + text + _MARK.format(number + 1)


def _opens(text: str) -> bool:
    return text.lstrip().startswith(_THINK)


def trace(rendered: str) -> Traced:
    found, bounds, removed, opened = [], [], 0, (-1, 0)
    for mark in _MARK_OR_BLOCK.finditer(rendered):
        place, removed = mark.start() - removed, removed + len(mark[0])
        if mark[1] is None:
            bounds.append(place)
        elif (number := int(mark[1])) % 2 == 0:
            opened = number, place
        elif number == opened[0] + 1:
            found.append(Found(number // 2, opened[1], place))
    return Traced(_MARK_OR_BLOCK.sub("", rendered), found, list(zip(bounds[::2], bounds[1::2], strict=False)))
