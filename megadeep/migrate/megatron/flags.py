"""A command line's flags, by their rows in the table."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from megadeep.errors import UserError
from megadeep.migrate.megatron.table import NO_EFFECT, REFUSED, TRANSLATED, Flag
from megadeep.migrate.translation import Translation
from megadeep.migrate.unknown import MARKER, is_unknown, is_unset, masked, reasons, shown

T = TypeVar("T")
_ROWS = (*(row for rows in TRANSLATED.values() for row in rows), *REFUSED)
_BY_NAME = {name: row for row in _ROWS for name in row.names.split()}
_IDLE = [(pattern, reason) for reason, patterns in NO_EFFECT.items() for pattern in patterns.split()]
# The config is whole without their values.
_OPTIONAL = {
    *("--save", "--load", "--pretrained-checkpoint", "--tensorboard-dir", "--wandb-project"),
    *("--tokenizer-model", "--vocab-file", "--deepspeed-config"),
}


def is_flag(word: str) -> bool:
    return re.match(r"--[A-Za-z]", word) is not None


def is_known(word: str) -> bool:
    return _name(word) in _BY_NAME or _idle(_name(word)) is not None


class Flags:
    """Gives each flag's value, or else Megatron-LM's default, and remembers which flags were asked for.

    The flags of a later line replace those of an earlier one. Unless the lines are `complete`, an unset
    variable among them may stand for further flags.
    """

    def __init__(self, lines: Sequence[Sequence[str]], result: Translation, complete: bool = True) -> None:
        self._result, self._complete = result, complete
        self._given: dict[Flag, tuple[str, list[str]]] = {}
        self._asked: set[Flag] = set()
        groups: list[list[str]] = []
        for line in lines:
            groups.append([""])
            for word in line:
                if re.match("[-–—]+[A-Za-z]", word):  # Also with the wrong dashes, to be refused.
                    groups.append(word.split("=", 1))
                else:
                    groups[-1].append(word)
        for spelt, *values in groups:
            for word in self._take(spelt, values):
                self._stray(word, spelt)
        self._check_known()

    def __getitem__(self, name: str) -> Any:
        self._asked.add(row := _BY_NAME[name])
        if row not in self._given:
            return False if row.kind is bool else row.default
        spelt, values = self._given[row]
        if row.kind in (bool, list):
            return row.kind is bool or values
        if not values and name in _OPTIONAL:
            return None
        if not values:
            raise UserError(f"{spelt} has no value; give it after --, as `-- {spelt} VALUE`")
        return values[0].strip("'\"") if row.kind is str else number(spelt, values[0], row.kind)

    def __contains__(self, name: str) -> bool:
        return _BY_NAME[name] in self._given

    def spelling(self, name: str) -> str:
        """Which of the flag's names was used."""
        return _name(self._given.get(_BY_NAME[name], (name,))[0])

    def required(self, name: str) -> Any:
        if (value := self[name]) is None:
            raise UserError(f"{name} is required; give it after --, as `-- {name} VALUE`")
        return value

    def choice(self, name: str, meanings: Mapping[str, T], instead: T) -> T:
        """What a flag's value means here, in any case of letters. Other values are refused."""
        if (value := str(self[name]).lower()) not in meanings:
            self._result.refuse(f"{name} {shown(self[name])}", f"megadeep lacks it, and uses {instead}")
        return meanings.get(value, instead)

    def finish(self) -> None:
        """Reports the refused flags, and those that nothing has asked for."""
        for row in REFUSED:
            name = row.names.split()[0]
            spelt, values = self._given.get(row, (name, [f"{row.default} (Megatron-LM's default)"]))
            if self[name] not in (None, False, row.harmless):
                self._result.refuse(shown(" ".join([spelt, *values])), row.text)
        for row, (spelt, _) in self._given.items():
            if row not in self._asked:
                self._result.ignore(spelt, "the other flags leave it nothing to do")

    def _take(self, spelt: str, values: list[str]) -> list[str]:
        """Records one flag, and returns the words after it that are not its own."""
        if not spelt:
            return values
        if row := _BY_NAME.get(name := _name(spelt)):
            count = {bool: 0, list: len(values)}.get(row.kind, 1)
            while (
                count > 1 and is_unset(values[count - 1]) and not re.fullmatch(r"[\d._]+", values[count - 2])
            ):
                count -= 1  # As in `--data-path A $MORE_FLAGS`.
            self._given[row] = spelt, values[:count]
            return values[count:]
        if idle := _idle(name):
            self._result.ignore(spelt, idle[1])
        else:
            nearest = difflib.get_close_matches(name[:100], _BY_NAME, n=1, cutoff=0.9)
            hint = "".join(f"; did you mean {each}?" for each in nearest)
            self._result.refuse(shown(spelt), f"megadeep does not know this flag, and leaves it out{hint}")
        has_values = not idle or idle[0].endswith("=")
        # Further words are its values too, unless they may be flags.
        return [word for word in values[has_values:] if "--" in word or _may_be_flags(word)]

    def _stray(self, word: str, flag: str) -> None:
        if word and is_unset(word) and self._complete:
            self._result.remark(reasons(word), "it is not set, so it adds no flags")
        elif is_unknown(word):
            self._result.refuse(
                "further flags",
                f"they depend on {reasons(word)}, and are left out; give them after --, or use --var",
            )
        elif word.strip():
            place = f" after {shown(flag)}" * bool(flag)
            self._result.refuse(f"`{masked(word)}`{place}", "this word belongs to no flag, and is left out")

    def _check_known(self) -> None:
        lacking = {
            spelt: reasons(*values)
            for row, (spelt, values) in self._given.items()
            if is_unknown(values) and row.names.split()[0] not in _OPTIONAL
        }
        if lacking:
            lines = [f"  {spelt} depends on {reason}" for spelt, reason in lacking.items()]
            example = " ".join(f"{spelt} VALUE" for spelt in lacking)
            advice = f"Give them after --, as `-- {example}`, or set variables with --var NAME=VALUE."
            raise UserError(
                "\n".join(["some values cannot be known without running the script:", *lines, advice])
            )


def number(name: str, text: str, kind: type = int) -> Any:
    try:
        value = kind(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 2**63:
        raise UserError(f"{name} must be a {'whole ' * (kind is int)}number from 0 up, not {shown(text)!r}")
    return value


def _may_be_flags(word: str) -> bool:
    return not MARKER.sub("", word) and not is_unset(word, "v")


def _name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _idle(name: str) -> tuple[str, str] | None:
    return next((each for each in _IDLE if fnmatchcase(name, each[0].removesuffix("="))), None)
