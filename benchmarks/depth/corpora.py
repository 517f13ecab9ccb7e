"""The benchmark's two texts, and what counting alone reaches on the first."""

import gzip
from pathlib import Path

import numpy as np

VALID_SHARE = 0.1


def bigram_loss(text: Path) -> float:
    """The validation loss of a table of byte pairs, counted on the training part."""
    ids = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)[1]
    train, valid = np.split(ids, [round(len(ids) * (1 - VALID_SHARE))])
    counts = np.ones((ids.max() + 1,) * 2)
    np.add.at(counts, (train[:-1], train[1:]), 1)
    return float(-np.log(counts / counts.sum(axis=1, keepdims=True))[valid[:-1], valid[1:]].mean())


def gcide(dictionary: Path, folder: Path) -> Path:
    """The first 8 MB of the dictionary, without its indentation."""
    if not (text := folder / "gcide.txt").exists():
        with gzip.open(dictionary, "rt", encoding="latin-1") as file:
            text.write_text("".join(line.lstrip(" ") for line in file.readlines(8_000_000)))
    return text
