"""Arguments that several commands take, and types that refuse bad values by name."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def add_config(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    what = "a YAML file, or a shipped config such as tiny"
    parser.add_argument("config", metavar="CONFIG", nargs="?" if optional else None, help=what)
    add_overrides(parser, "model.layers=100")


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=f"such as {example}")


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CKPT",
        help="a checkpoint, or a run folder for its newest; or the URL of either",
    )


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    what = "allow importing the custom classes and functions that the model's settings name"
    parser.add_argument("--trust-code", action="store_true", help=f"{what}, which runs their code")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def number(accept: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and accept(value)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")
        return value

    return parse


def listed(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(word.strip()) for word in text.split(",")]


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]i?)b?", text.strip().lower())
    if not match or not (count := round(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 24GiB")
    return count
