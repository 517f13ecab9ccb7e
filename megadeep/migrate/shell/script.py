"""Follows a script's assignments and branches, and collects the commands that would start Megatron-LM.

Where a condition cannot be known, both branches are followed, and what they disagree on becomes unknown.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise

from megadeep.errors import UserError
from megadeep.migrate.files import MAX_CHARACTERS, read_text
from megadeep.migrate.shell import syntax, tools
from megadeep.migrate.shell.ends import End, joined
from megadeep.migrate.shell.values import Status, holds, negated
from megadeep.migrate.shell.words import Value, Words, listed
from megadeep.migrate.unknown import MARKER, is_unknown, is_unset, markers, reasons, shown, unknown

# Every command line of Megatron-LM has one of these.
_SIZE_FLAG = re.compile(r"--(num[-_]layers|hidden[-_]size)(?![\w-])")
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SUCCEEDING = (":", "true", "set", "shift", "mkdir", "ulimit", "module")
# Examples are published with gaps, such as `DATA_PATH=<Specify path>_text_document`.
_GAP = re.compile(r"^([ \t]*(?:export )?(\w+)=)<[^<>()\n]+>\S*", re.MULTILINE)
_MOST_STEPS = 50_000
_MOST_DOUBTFUL_TURNS = 50  # of a loop that may have ended, such as one that waits for a file


class _Left(Exception):
    """A `return`, a `break` or a `continue`. Its arguments are those of `End.leaves`."""


class Script:
    """The state of one shell, which may read several files in turn."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.words = Words(given, self._substitute)
        self.commands: list[tuple[str, list[str]]] = []  # each with its place
        self.loose: list[tuple[str, list[str]]] = []  # lines of flags that belong to no command
        self.written: dict[str, str] = {}  # the files that the script would write
        self.unread: list[str] = []  # what may set variables, and cannot be read here
        self.assumed: list[str] = []  # the unset variables that conditions took for empty
        self._functions: dict[str, syntax.Node] = {}
        self._locals: list[dict[str, Value | None]] = []
        self._elsewhere: list[End] = []  # the branches that may have left the present function or loop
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
        if (path := _plain(path)) in self.written or is_unknown(path):
            return self.written.get(path)
        return read_text(found) if (found := self.find(path)) else None

    def find(self, path: str) -> str | None:
        places = (os.path.join(folder, path) for folder in ("", *self._folders))
        return next(filter(os.path.isfile, places), None)

    def _text_if_any(self, path: str) -> str | None:
        """Scripts also copy and print files that are no text, or are large."""
        with suppress(UserError):
            return self.text_of(path)
        return None

    def _source(self, path: str, text: str) -> None:
        self.words.set("BASH_SOURCE", path)
        text = _GAP.sub(lambda gap: gap[1] + unknown(f"${gap[2]}, which {path} leaves to be filled in"), text)
        self._until("return", partial(self._run, syntax.parse(text, path)))

    def _evaluate(self, text: str, source: str = "") -> Status:
        code = syntax.parse(text, source or self.words.place, counts_lines=False)
        return self._until("return", partial(self._run, code))

    def _until(self, how: str, run: Callable[[], Status]) -> Status:
        """Runs the code that a `return`, a `break` or a `continue` leaves, and joins its branches."""
        start, printed = len(self._elsewhere), self._output
        status, own = self._ended(run, "")
        if len(self._elsewhere) > start:
            own = own._replace(cause=self._elsewhere[-1].cause)
        ends = [end.after(how) for end in (*self._elsewhere[start:], own)]
        del self._elsewhere[start:]
        self._join(ends, printed)
        return status if len(ends) == 1 else None

    def _ended(self, run: Callable[[], Status], cause: str) -> tuple[Status, End]:
        try:
            status, leaves = run(), ()
        except _Left as left:
            status, leaves = None, left.args
        return status, End(leaves, self._has_exited, self.words.variables, self.written, self._output, cause)

    def _join(self, ends: list[End], printed: str) -> None:
        """Goes on from the ends that arrive here. The others wait for the end of their loop or function."""
        kept = [end for end in ends if not end.has_exited] or ends  # A branch that gives up has no say.
        here = [end for end in kept if not end.leaves] or kept[-1:]
        self._elsewhere += [end for end in kept if end.leaves and end is not here[0]]
        end = joined(here, printed)
        self.words.variables, self.written, self._output = end.variables, end.written, end.output
        self._has_exited = end.has_exited and bool(len(ends) == 1 or self.commands)
        if end.leaves:
            raise _Left(*end.leaves)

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
                pairs = pairwise(["", *terms])
                read = [
                    (words.pattern if sign in ("=", "==", "!=") else words.string)(term)
                    for sign, term in pairs
                ]
                return self._holds(read, is_double=True)
            case syntax.Arithmetic(text):
                return None if is_unknown(value := words.arithmetic(text)) else value != "0"
            case syntax.For():
                self._until("break", partial(self._for, node))
            case syntax.While():
                self._until("break", partial(self._while, node))
            case syntax.Function(name, body):
                self._functions[name] = body
        return status

    def _for(self, loop: syntax.For) -> Status:
        for item in self.words.fields(*loop.words):
            self.words.set(loop.name, self.words.cannot_know(item) if re.search(r"[*?{]", item) else item)
            self._turn(loop.body, None if is_unknown(self.words.value(loop.name)) else True)
        return True

    def _while(self, loop: syntax.While) -> Status:
        start = len(self._elsewhere)
        while (status := self._run(loop.condition)) is not False:
            self._turn(loop.body, status)
            if status is None or self._has_exited or len(self._elsewhere) - start > _MOST_DOUBTFUL_TURNS:
                break
        return True

    def _turn(self, body: syntax.Block, is_taken: Status) -> None:
        """One turn of a loop. One that may not be taken stands for any number of turns."""
        self._branch(is_taken, partial(self._until, "continue", partial(self._run, body)), lambda: True)

    def _holds(self, terms: list[str], is_double: bool) -> Status:
        if (status := holds(terms, is_double)) is not None:
            self.assumed += [reasons(term) for term in terms if term and is_unset(term)]
        self._doubt = reasons(*terms) if status is None else ""
        return status

    def _case(self, word: str, branches: Sequence[tuple[list[str], syntax.Block]]) -> Status:
        if not branches:
            return True
        (patterns, body), *others = branches
        matches = [self._holds([word, "==", self.words.pattern(each)], is_double=True) for each in patterns]
        status = "*" in patterns or True in matches or (None if None in matches else False)
        return self._branch(status, partial(self._run, body), partial(self._case, word, others))

    def _branch(self, condition: Status, *branches: Callable[[], Status]) -> Status:
        if condition is not None:
            return branches[not condition]()
        variables, written, printed = self.words.variables, self.written, self._output
        cause = f"a condition{f' on {shown(self._doubt, 100)}' * bool(self._doubt)} ({self.words.place})"
        exited, ends = self._has_exited, []
        self._uncertainties += 1
        for branch in branches:
            self.words.variables, self.written = variables.copy(), written.copy()
            self._output, self._has_exited = printed, exited
            ends.append(self._ended(branch, cause)[1])
        self._uncertainties -= 1
        self._join(ends, printed)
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
                    path = _plain(self.words.string(each.target))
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
        words = self.words.fields(*(item for item in items[count:] if isinstance(item, str)))
        if not words:
            for item in items[:count]:
                self.words.assign(item)
            return True
        # Assignments before a command hold for it alone.
        with self._restoring(*map(_name, items[:count])):
            for item in items[:count]:
                self.words.assign(item)
            if words[0] in self._functions:
                return self._call(self._functions[words[0]], words[1:])
            return self._builtin(words)

    @contextmanager
    def _restoring(self, *names: str) -> Iterator[dict[str, Value | None]]:
        saved = {name: self.words.variables.get(name) for name in names}
        try:
            yield saved
        finally:
            if saved:
                variables = self.words.variables | saved
                self.words.variables = {name: value for name, value in variables.items() if value is not None}

    def _declare(self, items: list[str | syntax.Array]) -> Status:
        for item in items[1:]:
            if isinstance(item, str) and not _is_assignment(item) and re.search("[$`\"']", item):
                self._declare(
                    [items[0], *map(_quoted, self._readable(str(items[0]), self.words.fields(item)))]
                )
                continue
            name = _name(item)
            if "-A" in items:
                self.words.keyed.add(name)
            if "-i" in items:
                self.words.whole.add(name)
            is_local = items[0] in ("local", "declare", "typeset") and "-g" not in items
            if is_local and self._locals and name not in self._locals[-1]:
                self._locals[-1][name] = self.words.variables.get(name)
                if item == name:
                    self.words.unset(name)
            self.words.assign(item)
        return True

    def _readable(self, command: str, words: list[str]) -> list[str]:
        """Leaves out, and notes, a program's output that stands where an assignment or a command would."""
        hidden = [word for word in words if is_unknown(word.partition("=")[0]) and not is_unset(word)]
        self.unread += [f"{command} of {reasons(word)}" for word in hidden]
        return [word for word in words if word not in hidden and _is_assignment(word)]

    def _call(self, body: syntax.Node, arguments: list[str]) -> Status:
        with self._restoring("@") as saved:
            self._locals.append(saved)
            self.words.variables["@"] = listed(arguments)
            status = self._until("return", partial(self._run, body))
            self._locals.pop()
        return status

    def _builtin(self, words: list[str]) -> Status:
        own, place = self.words, self.words.place
        match words:
            case ["[", *terms, "]"] | ["test", *terms]:
                return self._holds(terms, is_double=False)
            case ["break" | "continue" as how, "2" | "3" | "4" as loops]:
                raise _Left(*["break"] * (int(loops) - 1), how)
            case ["return" | "break" | "continue" as how, *_]:
                raise _Left(how)
            case ["exit", *_]:
                # A certain `exit` before the training command comes from a check of the arguments.
                self._has_exited = bool(self.commands or self._uncertainties)
            case ["false"]:
                return False
            case ["eval", *code]:
                if not MARKER.sub("", "".join(code)).strip():
                    self._readable("eval", code)
                return self._evaluate(" ".join(code))
            case ["source" | ".", path, *arguments]:
                if (text := self.text_of(path)) is None:
                    self.unread.append(f"source {'<(…)' if path.startswith('<(') else shown(path)}")
                elif not MARKER.sub("", text).strip():
                    self._readable("source", [text.strip()])
                else:
                    with self._restoring("BASH_SOURCE", *["@"] * bool(arguments)):
                        own.variables["@"] = listed(arguments) or own.variables["@"]
                        self._source(path, text)
            case ["unset", *names]:
                for name in names:
                    own.unset(name)
            case ["set", "--", *arguments]:
                own.variables["@"] = listed(arguments)
            case ["set", first, *_] if not first.startswith(("-", "+")):
                own.variables["@"] = listed(words[1:])
            case ["shift", *count] if re.fullmatch(r"\d{0,9}", "".join(count)):
                own.variables["@"] = listed(list(own.variables["@"].values())[int("".join(count) or 1) :])
            case ["let", *expressions]:
                for expression in expressions:
                    own.arithmetic(expression)
            case ["read" | "getopts" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                if words[0] == "getopts":
                    own.fields("$@")  # It reads the arguments.
                for name in filter(str.isidentifier, names):
                    own.set(name, own.cannot_know(f"{words[0]} {name}"))
                return None
            case ["cd" | "pushd", *_, path]:
                own.set("PWD", os.path.join(own.value("PWD"), path))
            case ["pwd", *_]:
                self._output += own.value("PWD") + "\n"
            case ["tee", path]:
                self.written[_plain(path)] = self._input
                self._output += self._input
            case [first, *_] if first.startswith("--"):
                self.loose.append((place, words))
            case [first, *_] if first not in _SUCCEEDING:
                return self._program(words)
        return True

    def _program(self, words: list[str]) -> Status:
        if (printed := tools.output(words, self._input, self._text_if_any)) is not None:
            self._output += printed
            return True
        # Only its name is shown, as its arguments may be secret.
        unseen = self.words.cannot_know(os.path.basename(words[0]) + " …" * (len(words) > 1))
        self._output += markers(self._input) or unseen
        for path, text in tools.written(words, self._text_if_any).items():
            self.written[_plain(path)] = unseen if text is None else text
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
                # As in `env A=1 bash -c …`, or in `srun --export=ALL,A=1 …`.
                lists = (re.sub("^--(export|env)=", "", word).split(",") for word in words if word != code)
                given = [_quoted(each) for items in lists for each in items if _is_assignment(each)]
                self._substitute("\n".join([*given, code]))
        return None


def _is_assignment(item: str | syntax.Array) -> bool:
    return isinstance(item, syntax.Array) or bool(syntax.ASSIGNMENT.fullmatch(item))


def _name(item: str | syntax.Array) -> str:
    return item.name if isinstance(item, syntax.Array) else re.split(r"[+=\[]", item)[0]


def _quoted(assignment: str) -> str:
    """An assignment whose value is already expanded."""
    name, _, value = assignment.partition("=")
    return f"{name}={shlex.quote(value)}"


def _plain(path: str) -> str:
    """The path without `./`, so that one file has one name."""
    return re.sub(r"(?<![^/])(\./+)+", "", path)
