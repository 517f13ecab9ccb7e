"""Printing that the commands share."""

import json
import sys
from typing import Any

from megadeep.text import printable


def warn(text: str) -> None:
    print(f"WARNING: {printable(text)}", file=sys.stderr)


def print_json(value: Any) -> None:
    """Prints JSON, with null for each number that is not finite."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_rows(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for label, text in rows.items():
        print(printable(f"{label:<{width}}  {text}"))
