"""Renders a chat with its template, checks that nothing is lost, and finds what counts in the loss."""

import json
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from os.path import commonprefix
from typing import NamedTuple

from megadeep.data.examples.marks import STUB, Found, MarkedChat, Traced, trace
from megadeep.data.examples.records import USUAL_ROLES, Chat, Json
from megadeep.data.tokenizer.chat import ChatTemplate, without_marks

_TAG = re.compile(r"<[^<>\s]+>")
_BEGUN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_PROBE_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"k": 1}}}


class Rendered(NamedTuple):
    text: str
    counted: list[tuple[int, int]]
    """The ranges of characters that count in the loss, in order."""
    is_open: bool
    """Whether the template writes no end marker after the last counted turn."""
    contents: list[str]
    """The messages' own texts, without the template's markers."""


class _CallStyle(NamedTuple):
    """The form in which a template expects tool calls. `transformers` asks for (False, False, "")."""

    is_flat: bool
    as_text: bool
    no_content: str | None

    def applied(self, message: Json) -> Json:
        def styled(call: Json) -> Json:
            function = call["function"]
            if self.as_text:
                function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
            return call | (function if self.is_flat else {"function": function})

        if "tool_calls" not in message:
            return message
        content = message["content"] or self.no_content
        return message | {"content": content, "tool_calls": list(map(styled, message["tool_calls"]))}


class ChatRenderer:
    """Renders chats with one template. Its methods raise ValueError if the template cannot write a chat."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._styles: dict[str, _CallStyle] = {}
        self.remarks = Counter[str]()
        """Counts for the log of harmless cases, such as empty answers that were left out."""

    def prompt(self, chat: Chat) -> str:
        """Renders a chat for generation, so that it ends with the opening of the assistant's next turn."""
        marked = MarkedChat(chat)
        return self._checked(chat, marked, dict(_contexts(marked.messages)), prompting=True)[0].text

    def example(self, chat: Chat) -> Rendered:
        """Renders a chat for training, and finds the assistant's turns in it.

        To find a turn, it renders that turn with only a few others, so the time is linear in the length.
        """
        marked = MarkedChat(chat)
        contexts = dict(_contexts(marked.messages))
        traced, own, remarks = self._checked(chat, marked, contexts, prompting=False)
        counted, is_open = [], False
        for turn, context in contexts.items():
            if not own[turn]:
                remarks["empty answers left out"] += 1
            elif marked.messages[turn].get("weight", 1):
                start, stop, is_open = self._stretch(traced, marked, turn, own[turn], context)
                counted.append((start, stop))
        remarks["chats given the end token, because their template has no end-of-turn marker"] += is_open
        others = sum(message["role"] not in USUAL_ROLES for message in chat.messages)
        remarks["messages of an unusual role, which do not count in the loss"] += others
        self.remarks += remarks
        return Rendered(traced.text, counted, is_open, [message["content"] for message in chat.messages])

    def _checked(
        self, chat: Chat, marked: MarkedChat, contexts: dict[int, list[Json]], prompting: bool
    ) -> tuple[Traced, dict[int | None, list[int]], Counter[str]]:
        """Renders a chat, and checks that every part of it was written.

        Also returns each message's indices in `found`, and counts of what the template drops on purpose.
        """
        text = without_marks(self._render(chat, prompting))
        traced = trace(self._render(Chat(marked.messages, marked.tools, marked.options), prompting))
        places: dict[int, int] = {}
        for place, (number, start, stop) in enumerate(traced.found):
            if number < len(marked.parts) and _holds(traced.text[start:stop], marked.parts[number].text):
                places.setdefault(number, place)
        own, remarks = defaultdict(list), Counter[str]()
        for number, part in enumerate(marked.parts[1:], 1):
            if number in places:
                own[part.message].append(places[number])
            elif part.message is None and part.text in chat.messages[0]["content"]:
                continue  # The system's message describes the tools itself.
            elif self._drops_by_design(marked, number, contexts, prompting):
                remarks["earlier turns whose reasoning the chat template drops"] += 1
            elif part.name != marked.EMPTY:
                raise ValueError(f"the chat template leaves out {part}")
        for name, key in _parameters(chat.tools or []):
            if key not in text:
                raise ValueError(f"the chat template leaves out the parameter {key!r} of the tool {name!r}")
        if traced.text != text:
            near = text[len(commonprefix([text, traced.text])) :][:40]  # noqa: RUF071
            raise ValueError(f"the chat template rewrites a message, so its turns cannot be found: {near!r}")
        return traced, own, remarks

    def _drops_by_design(
        self, marked: MarkedChat, number: int, contexts: dict[int, list[Json]], prompting: bool
    ) -> bool:
        """Whether a missing part is an earlier turn's reasoning, which the template drops on purpose."""
        turn, name, _ = marked.parts[number]
        if turn not in contexts or (turn == len(marked.messages) - 1 and not prompting):
            return False
        if name != marked.REASONING:
            return name == marked.INLINE_REASONING
        as_last = self._excerpt([*contexts[turn], marked.messages[turn]], marked)
        return any(found.part == number for found in as_last.found)

    def _stretch(
        self, traced: Traced, marked: MarkedChat, turn: int, places: list[int], context: list[Json]
    ) -> tuple[int, int, bool]:
        """A turn's start and stop, and whether it lacks an end marker.

        The template writes text of its own around the turn. Before the turn, what a generation prompt would
        hold does not count. After the turn, only what the template would end the chat with counts.
        """
        text, found, first, last = traced.text, traced.found, min(places), max(places)
        for inner in found[first:last]:
            if (part := marked.parts[inner.part]).message != turn:
                raise ValueError(f"the chat template writes {part} inside message {turn + 1}")
        before = found[first - 1].stop if first else 0
        after = found[last + 1].start if last + 1 < len(found) else len(text)
        body = Found(turn, found[first].start, found[last].stop)
        plain = self._excerpt([*context, {"role": "assistant", "content": STUB}], marked)
        start = before + _shared(text[before : body.start], self._opening(context, marked, plain))
        ending = _tail(self._excerpt([*context, marked.messages[turn]], marked))
        stop = body.stop + _shared(text[body.stop : after], ending)
        marker = _tail(plain)
        at_marker = body.stop + len(ending.removesuffix(marker))  # past a call's or a text's closing tag
        is_other = marker.strip() and ending.endswith(marker) and not text[at_marker:stop].strip()
        if is_other and (tag := _TAG.match(text, stop, after)):
            stop = tag.end()  # The template ends the last turn with one marker, and the others with another.
        start, stop = _by_blocks(traced, body, start, stop)
        return start, stop, not (marker + text[at_marker:stop]).strip()

    def _opening(self, context: list[Json], marked: MarkedChat, plain: Traced) -> str:
        """What follows the last part of `context` before the model writes. `plain` has a bare answer."""
        if context and "add_generation_prompt" in self._template.source_for(marked.tools):
            with suppress(ValueError):  # Some take no prompt without a user's message.
                return _tail(self._excerpt(context, marked, prompting=True))
        text, found, _ = plain
        return text[found[-2].stop if len(found) > 1 else 0 : found[-1].start if found else 0]

    def _excerpt(self, messages: list[Json], marked: MarkedChat, prompting: bool = False) -> Traced:
        return trace(
            self._render(Chat(messages, marked.tools and marked.tools[-1:], marked.options), prompting)
        )

    def _render(self, chat: Chat, prompting: bool) -> str:
        messages, tools, options = chat
        if any("tool_calls" in message for message in messages):
            if (source := self._template.source_for(tools)) not in self._styles:
                self._styles[source] = self._call_style(tools)
            messages = list(map(self._styles[source].applied, messages))
        return self._template.render(messages, tools, prompting, options)

    def _call_style(self, tools: list[Json] | None) -> _CallStyle:
        """Finds the first style in which the template writes a whole call, and not as a Python dict."""
        styles = [_CallStyle(*each) for each in product((False, True), (False, True), ("", None))]
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}]
        marked = MarkedChat(Chat([probe[0], probe[1] | {"tool_calls": [_PROBE_CALL]}]))
        for style in styles:
            with suppress(ValueError):
                text, found, _ = trace(
                    self._template.render(list(map(style.applied, marked.messages)), tools)
                )
                if len({each.part for each in found}) == len(marked.parts) - 1 and "{'k'" not in text:
                    return style
        return styles[0]


def _contexts(messages: list[Json]) -> Iterator[tuple[int, list[Json]]]:
    """Each of the assistant's turns, with the fewest earlier messages that make it a sound chat."""
    asked = answered = 0
    for number, message in enumerate(messages):
        if message["role"] == "user":
            asked = number
        elif message["role"] == "assistant":
            first, system = max(asked, answered), messages[0]["role"] not in ("user", "assistant")
            earlier = sorted({0 if system else asked, asked} - {first})
            yield number, [messages[at] | {"content": STUB} for at in earlier] + messages[first:number]
            answered = number


def _by_blocks(traced: Traced, body: Found, start: int, stop: int) -> tuple[int, int]:
    """A template's {% generation %} blocks decide, as far as they leave nothing of the turn out."""
    blocks = traced.blocks
    opening = bisect_right(blocks, body.start, key=lambda block: block[0]) - 1
    if opening >= 0 and blocks[opening][1] > body.start:
        start = blocks[opening][0]
    closing = bisect_left(blocks, body.stop, key=lambda block: block[1])
    if closing < len(blocks) and blocks[closing][0] < body.stop:
        stop = stop if traced.text[blocks[closing][1] : stop].strip() else blocks[closing][1]
    return start, stop


def _parameters(tools: list[Json]) -> Iterator[tuple[str, str]]:
    """Yields (tool name, parameter name) for each parameter whose name no template would escape."""
    for tool in tools:
        with suppress(KeyError, TypeError):  # It has none.
            function = tool.get("function", tool)
            keys = function["parameters"]["properties"]
            yield from ((function["name"], key) for key in keys if re.fullmatch(r"[\w-]+", key, re.ASCII))


def _holds(written: str, text: str) -> bool:
    """Whether `written` has all of `text`. Escaping only lengthens a text, and white space is ignored."""
    return len(written) >= len(text) or len("".join(written.split())) >= len("".join(text.split()))


def _tail(traced: Traced) -> str:
    return traced.text[traced.found[-1].stop :] if traced.found else traced.text


def _shared(text: str, other: str) -> int:
    """The length of their common start, which does not end within a marker such as <think> or [INST]."""
    common = other if text.startswith(other) else commonprefix([text, other])  # noqa: RUF071
    begun = len(common) < min(len(text), len(other)) and _BEGUN_TAG.search(common)
    return begun.start() if begun else len(common)
