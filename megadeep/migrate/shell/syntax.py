"""Parses Bash into a tree. Words stay as they were written, with their quotes."""

import re
from dataclasses import dataclass, field

from megadeep.errors import UserError

_REDIRECTION = r"\d*(?:<<<|<<-?|[<>]&|>>|>\||[<>](?!\())|&>>?"
_OPERATOR = re.compile(rf"{_REDIRECTION}|;;&?|;&|&&|\|[|&]?|[;&()\n]")
_BLANK = re.compile(r"(?:[ \t]|\\\n|#.*)*")
_ENDS = ("", ")", "}", ";;", ";;&", ";&", "then", "elif", "else", "fi", "do", "done", "esac")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=(.*)", re.DOTALL)


@dataclass
class Array:
    """`NAME=(words)`, or `NAME+=(words)`."""

    name: str
    appends: bool
    words: list[str]


@dataclass
class Redirection:
    operator: str
    target: str
    body: str = ""  # of a here-document


@dataclass
class Command:
    words: list[str | Array]


@dataclass
class Arithmetic:
    text: str


@dataclass
class Test:
    """`[[ words ]]`."""

    words: list[str]


@dataclass
class Block:
    nodes: list["Node"] = field(default_factory=list)
    is_subshell: bool = False


@dataclass
class If:
    """Also `a && b` and `a || b`, whose missing branch leaves the status of `a`."""

    condition: "Node"
    then: "Node | None"
    otherwise: "Node | None"


@dataclass
class Case:
    word: str
    branches: list[tuple[list[str], Block]]


@dataclass
class For:
    name: str
    words: list[str]
    body: Block


@dataclass
class While:
    condition: "Node"
    body: Block


@dataclass
class Function:
    name: str
    body: "Node"


@dataclass
class Pipeline:
    stages: list[tuple["Node", list[Redirection]]]
    place: str  # the file and line
    is_negated: bool = False


Node = Command | Arithmetic | Test | Block | If | Case | For | While | Function | Pipeline


def parse(text: str, source: str, counts_lines: bool = True) -> Block:
    """`source` names the text in messages."""
    parser = _Parser(text, source, counts_lines)
    return parser.block_until("")


def end_of(text: str, start: int, source: str) -> int:
    """The end of the character, the escape, the quoted string or the `$(…)`-like form at `start`."""
    return _Parser(text, source, counts_lines=False).end_of(start)


class _Parser:
    def __init__(self, text: str, source: str, counts_lines: bool, at: int = 0) -> None:
        self.text, self.source, self.counts_lines, self.at = text, source, counts_lines, at
        self.awaited: list[Redirection] = []  # here-documents, whose bodies begin on the next line
        self.peeked: str | None = None

    def place(self, at: int) -> str:
        line = self.text.count("\n", 0, at) + 1
        return f"{self.source}, line {line}" if self.counts_lines else self.source

    def end_of(self, start: int, in_quotes: bool = False) -> int:
        text = self.text
        if text[start] == "\\":
            return min(start + 2, len(text))
        if text.startswith("$((", start) and text[(end := self._closed(start + 2, ")")) - 2] == ")":
            return end
        if text.startswith("$(", start) or (text.startswith(("<(", ">("), start) and not in_quotes):
            inner = _Parser(text, self.source, self.counts_lines, start + 2)
            inner.block_until(")")
            return inner.at
        if text.startswith(("${", "$["), start):
            return self._closed(start + 2, "}" if text[start + 1] == "{" else "]", in_quotes)
        if text[start] == '"':
            return self._closed(start + 1, '"', in_quotes=True)
        if text[start] == "`" or (text[start] == "'" and not in_quotes):
            closed = re.compile(r"'[^']*'|`(?:\\.|[^`\\])*`", re.DOTALL).match(text, start)
            if not closed:
                raise UserError(f"{self.place(start)}: the {text[start]} is never closed")
            return closed.end()
        return start + 1

    def _closed(self, start: int, closer: str, in_quotes: bool = False) -> int:
        at, opener = start, {")": "(", "]": "["}.get(closer)
        while at < len(self.text):
            if self.text[at] == closer:
                return at + 1
            at = self._closed(at + 1, closer) if self.text[at] == opener else self.end_of(at, in_quotes)
        raise UserError(f"{self.place(start)}: the {self.text[start - 1]} is never closed")

    def peek(self) -> str:
        """The next operator or word; empty at the end."""
        if self.peeked is None:
            blank = _BLANK.match(self.text, self.at)
            end = self.at = blank.end() if blank else self.at
            if operator := _OPERATOR.match(self.text, end):
                end = operator.end()
            else:
                end = self.end_of(end) if end < len(self.text) else end
                while end < len(self.text) and self.text[end] not in " \t\n;&|()<>":
                    end = self.end_of(end)
            self.peeked = self.text[self.at : end]
        return self.peeked

    def take(self) -> str:
        token = self.peek()
        self.at, self.peeked = self.at + len(token), None
        while token == "\n" and self.awaited:
            self._read_body(self.awaited.pop(0))
        return token

    def _read_body(self, document: Redirection) -> None:
        end = re.escape(re.sub(r"""['"\\]""", "", document.target))
        tabs = "\t*" * document.operator.endswith("-")
        if not (found := re.compile(rf"^{tabs}{end}$", re.MULTILINE).search(self.text, self.at)):
            raise UserError(f"{self.place(self.at - 1)}: no line holds just {document.target}, to end the <<")
        document.body, self.at = self.text[self.at : found.start()], found.end()

    def takes(self, *tokens: str) -> bool:
        return self.peek() in tokens and bool(self.take())

    def skip(self, *tokens: str) -> None:
        while self.takes(*tokens):
            pass

    def expect(self, token: str) -> None:
        if self.peek() != token:
            raise self._unexpected(f", where Bash needs `{token}`" if token else "")
        self.take()

    def _unexpected(self, advice: str = "") -> UserError:
        name = self.peek().partition("=")[0]  # The value may be a secret.
        found = {"": "end of the text", "\n": "end of the line"}.get(self.peek(), f"`{name[:40]}`")
        return UserError(f"{self.place(self.at)}: unexpected {found}{advice}")

    def has_word(self) -> bool:
        return bool(self.peek()) and not _OPERATOR.fullmatch(self.peek())

    def word(self) -> str:
        if not self.has_word():
            raise self._unexpected()
        return self.take()

    def words(self, *separators: str) -> list[str]:
        found = []
        self.skip(*separators)
        while self.has_word():
            found.append(self.take())
            self.skip(*separators)
        return found

    def block(self) -> Block:
        block = Block()
        self.skip("\n")
        while self.peek() not in _ENDS:
            node: Node = self.pipeline()
            while self.peek() in ("&&", "||"):
                both = self.take() == "&&"
                self.skip("\n")
                node = If(node, self.pipeline(), None) if both else If(node, None, self.pipeline())
            block.nodes.append(node)
            self.skip("\n", ";", "&")
        return block

    def block_until(self, end: str) -> Block:
        block = self.block()
        self.expect(end)
        return block

    def pipeline(self) -> Pipeline:
        is_negated = self.takes("!")
        pipeline = Pipeline([], self.place(self.at), is_negated)
        while not pipeline.stages or self.takes("|", "|&"):
            self.skip("\n")
            redirections: list[Redirection] = []
            node = self.compound() or self.command(redirections)
            self.redirections(redirections)
            pipeline.stages.append((node, redirections))
        return pipeline

    def redirections(self, found: list[Redirection]) -> None:
        while re.fullmatch(_REDIRECTION, self.peek()):
            found.append(Redirection(self.take(), self.word()))
            if found[-1].operator.lstrip("0123456789") in ("<<", "<<-"):
                self.awaited.append(found[-1])

    def command(self, redirections: list[Redirection]) -> Command | Function:
        words: list[str | Array] = []
        self.redirections(redirections)
        while self.has_word():
            word = self.take()
            if (assigned := ASSIGNMENT.fullmatch(word)) and self.text.startswith("(", self.at):
                self.take()
                words.append(Array(assigned[1], bool(assigned[3]), self.words("\n")))
                self.expect(")")
            elif not words and self.peek() == "(":
                return self.function(word)
            else:
                words.append(word)
            self.redirections(redirections)
        if not (words or redirections) or self.peek() == "(":
            raise self._unexpected()
        return Command(words)

    def function(self, name: str) -> Function:
        if self.takes("("):
            self.expect(")")
        self.skip("\n")
        return Function(name, self.pipeline())

    def compound(self) -> Node | None:
        if (text := self.double_parentheses()) is not None:
            return Arithmetic(text)
        if self.takes("("):
            return Block(self.block_until(")").nodes, is_subshell=True)
        if self.takes("{"):
            return self.block_until("}")
        if self.takes("[["):
            words = []
            while self.peek() not in ("]]", ""):
                words.append(self.take())
            self.expect("]]")
            return Test([word for word in words if word != "\n"])
        if self.takes("function"):
            return self.function(self.word())
        if self.peek() in ("while", "until"):
            place, is_until = self.place(self.at), self.take() == "until"
            return While(Pipeline([(self.block(), [])], place, is_until), self.loop_body())
        parsers = {"if": self.conditional, "for": self.loop, "case": self.case}
        return parsers[self.take()]() if self.peek() in parsers else None

    def double_parentheses(self) -> str | None:
        if self.peek() != "(" or not self.text.startswith("((", start := self.at):
            return None
        self.at, self.peeked = self._closed(start + 1, ")"), None
        return self.text[start + 2 : self.at - 2]

    def conditional(self) -> If:
        condition, then = self.block_until("then"), self.block()
        if self.takes("elif"):
            return If(condition, then, self.conditional())
        otherwise = self.block() if self.takes("else") else Block()
        self.expect("fi")
        return If(condition, then, otherwise)

    def loop(self) -> Node:
        if (header := self.double_parentheses()) is None:
            return For(self.word(), self.words() if self.takes("in") else ['"$@"'], self.loop_body())
        first, condition, step, *_ = (Arithmetic(part.strip() or "1") for part in f"{header};;".split(";"))
        return Block([first, While(condition, Block([self.loop_body(), step]))])

    def loop_body(self) -> Block:
        self.skip("\n", ";")
        self.expect("do")
        return self.block_until("done")

    def case(self) -> Case:
        case = Case(self.word(), [])
        self.skip("\n")
        self.expect("in")
        self.skip("\n")
        while not self.takes("esac"):
            self.takes("(")
            patterns = self.words("|")
            self.expect(")")
            case.branches.append((patterns, self.block()))
            self.skip(";;", "\n")
        return case
