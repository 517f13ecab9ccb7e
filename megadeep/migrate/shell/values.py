"""Bash's integer arithmetic and its tests, on text that may be partly unknown."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from megadeep.migrate.unknown import MARKER, is_unknown, is_unset, markers

Status = bool | None  # None: only running the script would tell.


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if left * right >= 0 else -1)


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
    ast.Pow: lambda left, right: left ** range(64).index(right),
    ast.LShift: lambda left, right: left << range(64).index(right),
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def calculate(text: str) -> str | None:
    """The value of an expression of whole numbers, or None if it is anything else."""
    if is_unknown(text):
        return markers(text)
    if choice := re.fullmatch(r"([^?]*)\?([^?:]*):(.*)", text, re.DOTALL):
        condition = calculate(choice[1])
        return condition and calculate(choice[3 if condition == "0" else 2])
    if not re.fullmatch(r"[-+*/%()<>=!&|\s0-9]*", text):
        return None
    try:
        python = " ".join(text.replace("&&", " and ").replace("||", " or ").split()) or "0"
        return str(_number(ast.parse(python, mode="eval").body))
    except (SyntaxError, ValueError, ArithmeticError, KeyError, MemoryError):
        return None


def _number(node: ast.expr) -> int:
    match node:
        case ast.Constant(int() as value):
            pass
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            value = _number(operand) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, operation, right):
            value = _OPERATORS[type(operation)](_number(left), _number(right))
        case ast.Compare(left, [comparison], [right]):
            value = _OPERATORS[type(comparison)](_number(left), _number(right))
        case ast.BoolOp(joint, operands):
            value = (all if isinstance(joint, ast.And) else any)(map(_number, operands))
        case _:
            raise ValueError
    if abs(value) >= 2**63:
        raise OverflowError
    return int(value)


def holds(words: Sequence[str], is_double: bool) -> Status:
    """The result of `[ words ]`, or of `[[ words ]]`. An unset environment variable counts as empty."""
    if "(" in words:
        return None
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((at for at, word in enumerate(words) if word in joints), 0):
            sides = holds(words[:at], is_double), holds(words[at + 1 :], is_double)
            return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case ["!", *rest] if rest:
            return negated(holds(rest, is_double))
        case ["-z", word]:
            return negated(holds([word], is_double))
        case ["-n", word] | [word]:
            return False if is_unset(word) else bool(MARKER.sub("", word)) or None
        case [left, comparison, right]:
            return _compared(left, comparison, right, is_double)
        case [] | ["=" | "==" | "!=", _] | [_, "=" | "==" | "!="]:  # An unquoted variable was empty.
            return False
    return None


def _compared(left: str, comparison: str, right: str, is_double: bool) -> Status:
    left, right = ("" if is_unset(word, "e" if left and right else "ea") else word for word in (left, right))
    if is_unknown(left + right):
        return None
    if comparison in ("=", "==", "!="):
        return (fnmatchcase(left, right) if is_double else left == right) != (comparison == "!=")
    if comparison not in _COMPARISONS:
        return None
    if not (is_double or (left and right)):
        return False
    first, second = calculate(left), calculate(right)
    return bool(_COMPARISONS[comparison](int(first), int(second))) if first and second else None


def negated(status: Status) -> Status:
    return None if status is None else not status
