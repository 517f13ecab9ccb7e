"""A script's variables, and the expansion of its words."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from megadeep.errors import UserError
from megadeep.migrate.files import MAX_CHARACTERS
from megadeep.migrate.shell.syntax import ASSIGNMENT, Array, end_of
from megadeep.migrate.shell.values import calculate
from megadeep.migrate.unknown import is_unknown, is_unset, markers, shown, unknown

Value = dict[str, str]  # by index; a plain variable has just "0". It is never changed in place.

_BREAK, _KEPT = "\1", "\2"  # Between two fields; in a quoted field, which stays even if it is empty.
_PARAMETER = re.compile(r"([#!](?=[\w@*]))?(\w+|[@*#?$!])(?:\[([^\]]*)\])?(.*)", re.DOTALL)
_SIMPLE_PARAMETER = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!])")
_PLAIN = re.compile(r"""[^\\'"`$]+""")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_BRACES = re.compile(r"(?<![$\\])\{(?:(\d{1,4})\.\.(\d{1,4})|([\w./-]*(?:,[\w./-]*)+))\}")
_LONGEST_MATCHED = 1024


def listed(items: Sequence[str]) -> Value:
    return {str(index): item for index, item in enumerate(items)}


class Words:
    """`given` are the user's values of variables, which no assignment changes, and of `$1`, `$2` and so on.

    `substitute` returns the output of the commands in a `$(…)`.
    """

    def __init__(self, given: Mapping[str, str], substitute: Callable[[str], str]) -> None:
        self.given, self.substitute = given, substitute
        self.place = ""
        self.keyed: set[str] = set()  # the associative arrays
        self.whole: set[str] = set()  # the variables of `declare -i`
        self._read: set[str] = set()  # the variables that have been looked up
        last = max((int(name) for name in given if name.isdecimal()), default=0)
        arguments = [given.get(str(number), self._unset(str(number))) for number in range(1, last + 1)]
        self.variables: dict[str, Value] = {"@": listed(arguments), "PWD": {"0": "."}}

    def fields(self, *words: str) -> list[str]:
        expanded = _BREAK.join(
            self._expanded(word, splits=True) for each in words for word in self._braced(each)
        )
        return [field.replace(_KEPT, "") for field in expanded.split(_BREAK) if field]

    def string(self, word: str, quotes: str = "") -> str:
        """The word without splitting. `quotes` is `<<` for the body of a here-document."""
        return self._expanded(word, False, quotes).replace(_KEPT, "").replace(_BREAK, " ")

    def pattern(self, word: str) -> str:
        """The same for a word that is matched against. In quotes, `*` and `?` stand for themselves."""
        return glob.escape(self.string(word)) if _QUOTED.fullmatch(word) else self.string(word)

    def cannot_know(self, code: str) -> str:
        return unknown(f"`{shown(code)}` ({self.place})")

    def value(self, name: str) -> str:
        return self._items(name, None)[0]

    def has_read(self, name: str) -> bool:
        """After a `shift`, any argument may be read under another number."""
        return any(
            each == name or (name.isdecimal() and re.fullmatch(r"[@*#]|[1-9]\d*", each))
            for each in self._read
        )

    def set(self, name: str, value: str) -> None:
        self.variables[name] = {"0": value}

    def assign(self, assignment: str | Array) -> None:
        if isinstance(assignment, Array):
            name, words = assignment.name, assignment.words
            before = self.variables.get(name, {}) if assignment.appends else {}
            pairs = [found for word in words if (found := re.fullmatch(r"\[(.*?)\]=(.*)", word, re.DOTALL))]
            if pairs:
                self.variables[name] = before | {self.string(each[1]): self.string(each[2]) for each in pairs}
            else:
                self.variables[name] = listed([*before.values(), *self.fields(*words)])
            self._check_size(sum(map(len, self.variables[name].values())))
        elif found := ASSIGNMENT.fullmatch(assignment):
            name, key, value = found[1], self._key(found[1], found[2]), self.string(found[4])
            if value != (own := self._unset(name)):  # ARGS="$ARGS --flag" starts from nothing.
                value = value.replace(own, "")
            before = self.variables.get(name, {})
            start = before.get(key, "") if found[3] else ""
            value = self.arithmetic(f"{start or 0}+({value or 0})") if name in self.whole else start + value
            self.variables[name] = before | {key: value}

    def unset(self, target: str) -> None:
        """`target` is a variable, or one item of an array."""
        if found := re.fullmatch(r"(\w+)\[(.+)\]", target):
            key, items = self._key(*found.groups()), self.variables.get(found[1], {})
            kept = {index: item for index, item in items.items() if index != key}
            self.variables[found[1]] = {"0": markers(key)} if is_unknown(key) else kept
        elif target != "@":
            self.variables.pop(target, None)

    def arithmetic(self, text: str) -> str:
        text = re.sub(r"^\s*(\+|-)\1(\w+)\s*$", r"\2\1\1", self.string(text))
        text = re.sub(r"^\s*(\w+)(\+|-)\2\s*$", r"\1\2=1", text)
        if found := re.fullmatch(r"\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", text, re.DOTALL):
            name, operation, right = found.groups()
            self.set(name, result := self.arithmetic(f"{name}{operation}({right})" if operation else right))
            return result
        numbers = markers(text) or re.sub(
            r"\b[A-Za-z_]\w*", lambda name: f"({self.value(name[0]) or 0})", text
        )
        return calculate(numbers) or self.cannot_know(f"$(({text}))")

    def _check_size(self, size: int) -> None:
        if size > MAX_CHARACTERS:
            raise UserError(f"{self.place}: a value grows beyond {MAX_CHARACTERS:,} characters")

    def _braced(self, word: str) -> list[str]:
        """`a{1,2}` and `a{01..12}` are several words, unless they are quoted."""
        found = _BRACES.search(word)
        if not found or any(word[: found.start()].count(quote) % 2 for quote in "'\"`"):
            return [word]
        if found[3]:
            items = found[3].split(",")
        else:
            first, last = int(found[1]), int(found[2])
            width = max(map(len, found.group(1, 2))) * bool(re.search(r"[{.]0\d", found[0]))
            step = 1 if first <= last else -1
            items = [str(number).zfill(width) for number in range(first, last + step, step)]
        ends = self._braced(word[found.end() :])
        self._check_size(len(items) * len(ends) * len(word))
        return [word[: found.start()] + item + end for item in items for end in ends]

    def _expanded(self, word: str, splits: bool, quotes: str = "") -> str:
        result, at = "", 0
        while at < len(word):
            simple, character = _SIMPLE_PARAMETER.match(word, at), word[at]
            if found := simple or _PLAIN.match(word, at):
                end = found.end()
            else:
                end = at + 1 if quotes and character in "'\"" else end_of(word, at, self.place)
            part, at = word[at:end], end
            if character in "$`" and len(part) > 1:
                items = self._parameter(part[1:]) if simple else self._computed(part)
                if splits and not quotes:
                    others = "".join(set(self.variables.get("IFS", {}).get("0", "")) & set(",:;/|"))
                    result += re.sub(rf"[ \t\n{others}]+", _BREAK, " ".join(items))
                else:
                    result += (_BREAK + _KEPT).join(items)
            elif character == "\\":
                escapes = not quotes or part[1:] in "$`\\" + '"' * (quotes == '"')
                result += "" if part == "\\\n" else part[1:] if escapes else part
            elif character == "'" and not quotes:
                result += _KEPT + part[1:-1]
            elif character == '"' and not quotes:
                inner = self._expanded(part[1:-1], splits, '"')
                result += _KEPT * (bool(inner) or "@" not in part) + inner
            else:
                result += part
            self._check_size(len(result))
        return result

    def _computed(self, part: str) -> list[str]:
        if part.startswith("${"):
            return self._parameter(part[2:-1])
        if part.startswith("$["):
            return [self.arithmetic(part[2:-1])]
        if part.startswith("$((") and part.endswith("))"):
            return [self.arithmetic(part[3:-2])]
        return [self.substitute(part.removeprefix("$")[1:-1])]

    def _unset(self, name: str) -> str:
        if name.isdecimal():
            return unknown(f"the script's argument ${name}", "a")
        return unknown(f"${name}", "e")

    def _key(self, name: str, index: str | None) -> str:
        return "0" if index is None else self.string(index) if name in self.keyed else self.arithmetic(index)

    def _items(self, name: str, index: str | None) -> list[str]:
        self._read.add(name)
        if name in ("@", "*") or index in ("@", "*"):
            name = name.replace("*", "@")
            if name in self.given:
                return self.given[name].split()
            items = list(self.variables.get(name, {"0": self._unset(name)}).values())
            return [" ".join(items)] if index == "*" else items
        if name == "#":
            return [str(len(self.variables["@"]))]
        if name in ("?", "$", "!"):
            return [self.cannot_know(f"${name}")]
        if name.isdecimal() and name != "0":
            return [self.variables["@"].get(str(int(name[:9]) - 1), self._unset(name))]
        if name in self.given:
            return [self.given[name]]
        key = self._key(name, index)
        return [markers(key) or self.variables.get(name, {}).get(key, self._unset(name))]

    def _parameter(self, text: str) -> list[str]:
        """The fields of `${text}`."""
        if not (found := _PARAMETER.fullmatch(text)) or (found[1] == "!" and found[3]):
            return [self.cannot_know(f"${{{text}}}")]
        prefix, name, index, operation = found.groups()
        items = self._items(name, index)
        if prefix == "!":
            items = [markers(*items)] if is_unknown(items) else self._items("".join(items), None)
        elif prefix:
            return [markers(*items) or str(len(items if index in ("@", "*") or name == "@" else items[0]))]
        if choice := re.fullmatch(r"(:?)([-=?+])(.*)", operation, re.DOTALL):
            value = "".join(items)
            is_missing = is_unset(value) and bool(choice[1] or value or not items)
            if choice[2] == "?" or is_missing == (choice[2] == "+"):
                return [""] if choice[2] == "+" else items
            other = self.string(choice[3])
            if choice[2] == "=":
                self.set(name, other)
            return [other]
        if not operation or is_unknown(items):
            return [markers(*items)] if operation else items
        if operation.startswith(":") and (name == "@" or index == "@"):
            skipped = operation[1:].strip()
            is_simple = skipped.isdecimal() and (first := int(skipped[:9]) - (name == "@")) >= 0
            return items[first:] if is_simple else [self.cannot_know(f"${{{text}}}")]
        edited = [self._edited(item, operation) for item in items]
        return [self.cannot_know(f"${{{text}}}") if item is None else item for item in edited]

    def _edited(self, value: str, operation: str) -> str | None:
        if operation in (",,", "^^"):
            return value.lower() if operation == ",," else value.upper()
        if is_unknown(operation := self.string(operation)):
            return markers(operation)
        if found := re.fullmatch(r"(//?)([^/*?\[#%]+)/?(.*)", operation, re.DOTALL):
            self._check_size(value.count(found[2]) * len(found[3]))
            return value.replace(found[2], found[3], 1 if found[1] == "/" else -1)
        if found := re.fullmatch(r":(\d{1,9})(?::(\d{1,9}))?", operation):
            return value[int(found[1]) :][: int(found[2] or len(value))]
        if (found := re.fullmatch(r"(##?|%%?)(.*)", operation, re.DOTALL)) and len(value) <= _LONGEST_MATCHED:
            splits = [(value[:at], value[at:]) for at in range(len(value) + 1)]
            cuts = splits if found[1][0] == "#" else [(end, start) for start, end in reversed(splits)]
            ordered = cuts if len(found[1]) == 1 else cuts[::-1]
            return next((rest for cut, rest in ordered if fnmatchcase(cut, found[2])), value)
        return None
