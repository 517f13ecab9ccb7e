"""Renders chat templates. They are untrusted Jinja code, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CHAT_CHARACTERS = 2**26
# Around what a template's {% generation %} blocks give. Unicode keeps these two for a program's own use.
OPENS, CLOSES = "\ufdd0", "\ufdd1"
_TODAY = datetime(2025, 1, 1)  # Every rank and every resume must get the same tokens.


@dataclass(frozen=True)
class ChatTemplate:
    sources: dict[str, str]
    """The templates' Jinja sources, by name. Most tokenizers have only `default`."""
    tokens: dict[str, str]
    """The special tokens that it may name, such as `eos_token`."""

    def source_for(self, tools: Any) -> str:
        """Chooses a template as `transformers` does. Raises ValueError if none applies."""
        name = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ValueError(f"of the chat templates {sorted(self.sources)}, none is named 'default'")
        return self.sources[name]

    def check(self) -> None:
        """Raises ValueError if the default template is not valid Jinja."""
        try:
            _compiled(self.source_for(None))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Any = None,
        prompting: bool = False,
        options: Any = None,
    ) -> str:
        """Renders a chat as `transformers` does, or raises ValueError. `prompting` opens the next turn."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompting}
        source, parts, size = self.source_for(tools), [], 0
        try:
            for part in _compiled(source).generate(
                self.tokens | {"documents": None} | (options or {}) | given
            ):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHAT_CHARACTERS:
                    _refuse(f"it gives more than {MAX_CHAT_CHARACTERS:,} characters")
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise ValueError(f"the chat template fails on it: {error}") from None
        return "".join(parts)


def without_marks(rendered: str) -> str:
    return rendered.replace(OPENS, "").replace(CLOSES, "")


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (nodes.Output([nodes.TemplateData(mark)]) for mark in (OPENS, CLOSES))
        return [opens, *body, closes]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    return sandbox.from_string(source, {"raise_exception": _refuse, "strftime_now": _TODAY.strftime})
