"""Reads a script or a DeepSpeed config as text."""

import re

from megadeep.errors import UserError

MAX_CHARACTERS = 1 << 20


def read_text(path: str) -> str:
    try:
        # A shell takes any bytes, and scripts have comments in all encodings.
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if re.search("[\0-\2]", text):
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is larger than {MAX_CHARACTERS >> 20} MiB, so it is no script or config")
    return text
