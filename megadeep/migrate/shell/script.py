"""Follows a script's assignments and branches, and collects the commands that would start Megatron-LM.

Where a condition cannot be known, both branches are followed, and what they disagree on becomes unknown.
"""

import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, takewhile

from megadeep.errors import UserError
from megadeep.migrate.files import MAX_CHARACTERS, read_text
from megadeep.migrate.shell import syntax, tools
from megadeep.migrate.shell.values import Status, holds, negated
from megadeep.migrate.shell.words import Value, Words, listed
from megadeep.migrate.unknown import is_unknown, is_unset, markers, reasons, shown, unknown

# Every command line of Megatron-LM has one of these.
_SIZE_FLAG = re.compile(r"--(num[-_]layers|hidden[-_]size)(?![\w-])")
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SUCCEEDING = (":", "true", "set", "mkdir", "ulimit", "module")
# Examples are published with gaps, such as `DATA_PATH=<Specify path>_text_document`.
_GAP = re.compile(r"^([ \t]*(?:export )?(\w+)=)<[^<>()\n]+>\S*", re.MULTILINE)
_MOST_STEPS = 50_000


class _Left(Exception):
    """A `return`, a `break` or a `continue`."""


class Script:
    """The state of one shell, which may read several files in turn."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.words = Words(given, self._substitute)
        self.commands: list[tuple[str, list[str]]] = []  # each with its place
        self.loose: list[tuple[str, list[str]]] = []  # lines of flags that belong to no command
        self.written: dict[str, str] = {}  # the files that the script would write
        self.unread: list[str] = []  # the files that it sources, and that are not here
        self.assumed: list[str] = []  # the unset variables that conditions took for empty
        self._functions: dict[str, syntax.Node] = {}
        self._locals: list[dict[str, Value | None]] = []
        self._folders: list[str] = []
        self._input = self._output = ""
        self._doubt = ""  # why the latest test could not be decided
        self._has_exited = False
        self._steps = self._uncertainties = 0

    def read(self, path: str, text: str) -> None:
        self._folders.append(os.path.dirname(path))
        self.words.set("0", path)
        if nodes := re.search(r"^#SBATCH\s+(?:--nodes[= ]|-N)\s*(\d+)(?!\S)", text, re.MULTILINE):
            for name in ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"):
                self.words.set(name, nodes[1])
        try:
            self._source(path, text)
            for name, job in list(self.written.items()):  # A script may write the job that it submits.
                if not self.commands and _SIZE_FLAG.search(job):
                    self._evaluate(job, f"{path}, in {shown(name)}")
        except RecursionError:
            raise UserError(f"{path} is nested too deeply, or calls itself") from None

    def text_of(self, path: str) -> str | None:
        """A file that the script has written, or that lies here or beside the script."""
        if path in self.written or is_unknown(path):
            return self.written.get(path)
        return read_text(found) if (found := self.find(path)) else None

    def find(self, path: str) -> str | None:
        places = (os.path.join(folder, path) for folder in ("", *self._folders))
        return next(filter(os.path.isfile, places), None)

    def _source(self, path: str, text: str) -> None:
        self.words.set("BASH_SOURCE", path)
        text = _GAP.sub(lambda gap: gap[1] + unknown(f"${gap[2]}, which {path} leaves to be filled in"), text)
        self._until_left(syntax.parse(text, path))

    def _evaluate(self, text: str, source: str = "") -> Status:
        return self._until_left(syntax.parse(text, source or self.words.place, counts_lines=False))

    def _until_left(self, node: syntax.Node) -> Status:
        try:
            return self._run(node)
        except _Left:
            return None

    def _substitute(self, code: str) -> str:
        state, place = (self.words.variables.copy(), self._has_exited), self.words.place
        printed, _ = self._printed(partial(self._evaluate, code), "")
        (self.words.variables, self._has_exited), self.words.place = state, place
        return printed.rstrip("\n")

    def _printed(self, run: Callable[[], Status], piped: str) -> tuple[str, Status]:
        """Runs with this input, and takes the output away. After a `return`, the output stays."""
        before, start, self._input = self._input, len(self._output), piped
        try:
            status = run()
        finally:
            self._input = before
        self._output, printed = self._output[:start], self._output[start:]
        return printed, status

    def _run(self, node: syntax.Node | None, status: Status = True) -> Status:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise UserError(
                f"{self.words.place}: the script loops too long to be read; give its flags after --"
            )
        words = self.words
        match node:
            case syntax.Block(nodes, is_subshell):
                before = words.variables.copy() if is_subshell else None
                for each in nodes:
                    if not self._has_exited:
                        status = self._run(each)
                words.variables = before or words.variables
            case syntax.Pipeline():
                return self._pipeline(node)
            case syntax.Command():
                return self._command(node.words)
            case syntax.If(condition, then, otherwise):
                branches = partial(self._run, then, True), partial(self._run, otherwise, False)
                return self._branch(self._run(condition), *branches)
            case syntax.Case(word, branches):
                return self._case(words.string(word), branches)
            case syntax.Test(terms):
                return self._holds([words.string(term) for term in terms], is_double=True)
            case syntax.Arithmetic(text):
                return None if is_unknown(value := words.arithmetic(text)) else value != "0"
            case syntax.For(name, items, body):
                for item in words.fields(*items):
                    words.set(name, words.cannot_know(item) if re.search(r"[*?{]", item) else item)
                    if not self._goes_on(body, words.value(name)):
                        break
            case syntax.While(condition, body):
                while (status := self._run(condition)) is not False:
                    if not self._goes_on(body, unknown("") if status is None else "") or status is None:
                        break
            case syntax.Function(name, body):
                self._functions[name] = body
        return status

    def _goes_on(self, body: syntax.Block, item: str) -> bool:
        """Takes one turn of a loop. An unknown item may stand for any number of turns."""
        try:
            self._branch(None if is_unknown(item) else True, partial(self._run, body), lambda: True)
        except _Left as left:
            if left.args[0] == "return":
                raise
            return bool(left.args[0] == "continue")
        return True

    def _holds(self, terms: list[str], is_double: bool) -> Status:
        if (status := holds(terms, is_double)) is not None:
            self.assumed += [reasons(term) for term in terms if term and is_unset(term)]
        self._doubt = reasons(*terms) if status is None else ""
        return status

    def _case(self, word: str, branches: Sequence[tuple[list[str], syntax.Block]]) -> Status:
        if not branches:
            return True
        (patterns, body), *others = branches
        matches = [self._holds([word, "==", self.words.string(each)], is_double=True) for each in patterns]
        status = "*" in patterns or True in matches or (None if None in matches else False)
        return self._branch(status, partial(self._run, body), partial(self._case, word, others))

    def _branch(self, condition: Status, *branches: Callable[[], Status]) -> Status:
        if condition is not None:
            return branches[not condition]()
        variables, written, exited = self.words.variables, self.written, self._has_exited
        cause = f"a condition{f' on {shown(self._doubt, 100)}' * bool(self._doubt)} ({self.words.place})"
        printed, ends = self._output, []
        self._uncertainties += 1
        for branch in branches:
            self.words.variables, self.written, self._has_exited = variables.copy(), written.copy(), False
            with suppress(_Left):
                branch()
            ends.append((self._has_exited, self.words.variables, self.written))
        self._uncertainties -= 1
        # A branch that gives up has no say.
        kept = [end for end in ends if not end[0]] or ends
        (_, first, first_files), (_, second, second_files) = kept[0], kept[-1]
        self.words.variables = {
            name: _merged(name, first.get(name, {}), second.get(name, {}), cause) for name in first | second
        }
        self.written = {
            path: text if first_files.get(path, text) == text else unknown(cause)
            for path, text in (first_files | second_files).items()
        }
        self._output = printed + unknown(cause) * (self._output != printed)
        self._has_exited = exited or (all(end[0] for end in ends) and bool(self.commands))
        return None

    def _pipeline(self, pipeline: syntax.Pipeline) -> Status:
        text, status, self._doubt = self._input, None, ""
        for node, redirections in pipeline.stages:
            self.words.place = pipeline.place
            for each in redirections:
                text = self._redirected_input(each, text)
            text, status = self._printed(partial(self._run, node), text)
            for each in redirections:
                if each.operator.lstrip("1&") in (">", ">>", ">|"):
                    path = self.words.string(each.target)
                    before = self.written.get(path, "") if ">>" in each.operator else ""
                    self.written[path] = (before + text)[:MAX_CHARACTERS]
                    text = ""
        self._output = (self._output + text)[:MAX_CHARACTERS]
        return negated(status) if pipeline.is_negated else status

    def _redirected_input(self, redirection: syntax.Redirection, text: str) -> str:
        if redirection.operator in ("<<", "<<-"):
            is_quoted = re.search(r"""['"\\]""", redirection.target)
            return redirection.body if is_quoted else self.words.string(redirection.body, quotes="<<")
        if redirection.operator == "<<<":
            return self.words.string(redirection.target) + "\n"
        return self.words.cannot_know(f"< {redirection.target}") if redirection.operator == "<" else text

    def _command(self, items: list[str | syntax.Array]) -> Status:
        if items and items[0] in _DECLARATIONS:
            return self._declare(items)
        count = next((at for at, item in enumerate(items) if not _is_assignment(item)), len(items))
        # Assignments before a command are for its environment alone.
        words = self.words.fields(*(item for item in items[count:] if isinstance(item, str)))
        if not words:
            for item in items[:count]:
                self.words.assign(item)
            return True
        if words[0] in self._functions:
            return self._call(self._functions[words[0]], words[1:])
        return self._builtin(words)

    def _declare(self, items: list[str | syntax.Array]) -> Status:
        for item in items[1:]:
            name = item.name if isinstance(item, syntax.Array) else item.partition("=")[0]
            if "-A" in items:
                self.words.keyed.add(name)
            if items[0] == "local" and self._locals:
                self._locals[-1].setdefault(name, self.words.variables.get(name))
            self.words.assign(item)
        return True

    def _call(self, body: syntax.Node, arguments: list[str]) -> Status:
        self._locals.append({"@": self.words.variables["@"]})
        self.words.variables["@"] = listed(arguments)
        status = self._until_left(body)
        variables = self.words.variables | self._locals.pop()
        self.words.variables = {name: value for name, value in variables.items() if value is not None}
        return status

    def _builtin(self, words: list[str]) -> Status:
        own, place = self.words, self.words.place
        match words:
            case ["[", *terms, "]"] | ["test", *terms]:
                return self._holds(terms, is_double=False)
            case ["return" | "break" | "continue" as how, *_]:
                raise _Left(how)
            case ["exit", *_]:
                # A certain `exit` before the training command comes from a check of the arguments.
                self._has_exited = bool(self.commands or self._uncertainties)
            case ["false"]:
                return False
            case ["eval", *code]:
                return self._evaluate(" ".join(code))
            case ["source" | ".", path, *_]:
                if (text := self.text_of(path)) is None:
                    self.unread.append(shown(path))
                else:
                    outer = own.value("BASH_SOURCE")
                    self._source(path, text)
                    own.set("BASH_SOURCE", outer)
            case ["unset", *names]:
                own.variables = {
                    name: each for name, each in own.variables.items() if name not in {*names} - {"@"}
                }
            case ["shift"] | ["shift", "1" | "2"]:
                own.variables["@"] = listed(list(own.variables["@"].values())[1 + (words[-1] == "2") :])
            case ["let", *expressions]:
                for expression in expressions:
                    own.arithmetic(expression)
            case ["read" | "getopts" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                for name in filter(str.isidentifier, names):
                    own.set(name, own.cannot_know(" ".join(words)))
                return None
            case ["cd" | "pushd", *_, path]:
                own.set("PWD", os.path.join(own.value("PWD"), path))
            case ["pwd", *_]:
                self._output += own.value("PWD") + "\n"
            case ["tee", path]:
                self.written[path] = self._input
                self._output += self._input
            case [first, *_] if first.startswith("--"):
                self.loose.append((place, words))
            case [first, *_] if first not in _SUCCEEDING:
                return self._program(words)
        return True

    def _program(self, words: list[str]) -> Status:
        if (printed := tools.output(words, self._input, self.text_of)) is not None:
            self._output += printed
            return True
        self._output += markers(self._input) or self.words.cannot_know(" ".join(words))
        if words[0] in ("printf", "grep", "sed", "awk"):
            return None
        # As in `srun bash -c "torchrun …"`, or in `sbatch <<EOF`.
        scripts = [each for each in (*words, self._input) if _SIZE_FLAG.search(each) and " " in each]
        if any(_SIZE_FLAG.fullmatch(word.partition("=")[0]) for word in words):
            self.commands.append((self.words.place, words))
        elif scripts and scripts[0].lstrip().startswith("--"):  # A wrapper gets the flags as one word.
            self.commands.append((self.words.place, " ".join(words).split()))
        else:
            inline = [code for option, code in pairwise(words) if option in ("-c", "-lc")]
            is_shell = any(os.path.basename(word) in ("bash", "sh") for word in words)
            for code in (scripts or inline * is_shell)[:1]:
                self._substitute(code)
        return None


def _is_assignment(item: str | syntax.Array) -> bool:
    return isinstance(item, syntax.Array) or bool(syntax.ASSIGNMENT.fullmatch(item))


def _merged(name: str, first: Value, second: Value, cause: str) -> Value:
    """A variable after two branches. Flags that both have at its start or its end stay known."""
    if first == second:
        return first
    is_text = {*first, *second} == {"0"}
    one, other = (each.get("0", "").split() if is_text else list(each.values()) for each in (first, second))
    start = _shared(one, other)
    end = _shared(one[start:][::-1], other[start:][::-1])
    parts = [" ".join(each[start : len(each) - end]) for each in (one, other)]
    options = " or ".join(f"`{shown(part)}`" if part else "nothing" for part in parts)
    may_be_flags = any("--" in part or not is_unset(markers(part), "v") for part in parts)
    middle = unknown(f"{cause}, which gives ${name} {options}", "x" if may_be_flags else "v")
    items = [*one[:start], middle, *one[len(one) - end :]]
    margin = " " * (len(items) > 1)  # The text may be joined to other flags.
    return {"0": margin + " ".join(items) + margin} if is_text else listed(items)


def _shared(first: list[str], second: list[str]) -> int:
    """How many words both begin with."""
    return len([*takewhile(bool, map(operator.eq, first, second))])
