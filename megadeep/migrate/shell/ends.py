"""The state in which a branch of a script ends, and what is known after several such branches."""

import operator
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

from megadeep.migrate.shell.words import Value, listed
from megadeep.migrate.unknown import is_unset, markers, masked, unknown


class End(NamedTuple):
    leaves: tuple[str, ...]  # ("return",), or ("break", "continue") for `continue 2`; empty if it goes on
    has_exited: bool
    variables: dict[str, Value]
    written: dict[str, str]
    output: str
    cause: str  # the condition under which it is reached

    def after(self, how: str) -> "End":
        """The same at the end of the code that `how` leaves. Nothing leads out of a function."""
        if how == "return":
            return self._replace(leaves=())
        return self._replace(leaves=self.leaves[1:]) if self.leaves[:1] == (how,) else self


def joined(ends: list[End], printed: str) -> End:
    """What the ends disagree on becomes unknown. `printed` is the output before they parted."""
    return reduce(partial(_both, printed), ends)


def _both(printed: str, first: End, second: End) -> End:
    cause = first.cause
    return first._replace(
        variables={
            name: _merged(name, first.variables.get(name, {}), second.variables.get(name, {}), cause)
            for name in first.variables | second.variables
        },
        written={
            path: text if first.written.get(path, text) == text else unknown(cause)
            for path, text in (first.written | second.written).items()
        },
        output=first.output if first.output == second.output else printed + unknown(cause),
    )


def _merged(name: str, first: Value, second: Value, cause: str) -> Value:
    """A variable after two branches. Flags that both have at its start or its end stay known."""
    if first == second:
        return first
    is_text = {*first, *second} == {"0"}
    one, other = (each.get("0", "").split() if is_text else list(each.values()) for each in (first, second))
    start = _shared(one, other)
    end = _shared(one[start:][::-1], other[start:][::-1])
    parts = [" ".join(each[start : len(each) - end]) for each in (one, other)]
    options = " or ".join(f"`{masked(part)}`" if part else "nothing" for part in parts)
    may_be_flags = any("--" in part or not is_unset(markers(part), "v") for part in parts)
    middle = unknown(f"{cause}, which gives ${name} {options}", "x" if may_be_flags else "v")
    items = [*one[:start], middle, *one[len(one) - end :]]
    margin = " " * (len(items) > 1)  # The text may be joined to other flags.
    return {"0": margin + " ".join(items) + margin} if is_text else listed(items)


def _shared(first: list[str], second: list[str]) -> int:
    """How many words both begin with."""
    return len([*takewhile(bool, map(operator.eq, first, second))])
