"""Printing that the commands share."""

import json
import sys
from typing import Any

from megadeep.text import printable, table_lines


def warn(text: str) -> None:
    print(f"WARNING: {printable(text)}", file=sys.stderr)


def print_json(value: Any) -> None:
    """Prints JSON, with null for each number that is not finite."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print("\n".join(table_lines([header, *rows])))


def print_rows(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for label, text in rows.items():
        print(printable(f"{label:<{width}}  {text}"))
