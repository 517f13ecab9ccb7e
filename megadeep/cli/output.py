"""Printing that the commands share."""

import json
import sys
from typing import Any

from megadeep.text import printable


def warn(text: str) -> None:
    print(f"WARNING: {printable(text)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_rows(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for label, text in rows.items():
        print(printable(f"{label:<{width}}  {text}"))
