"""The names of the files that make up a tokenised dataset."""

import os
from dataclasses import dataclass

SUFFIXES = (".bin", ".idx", ".meta.json", ".tokenizer.json")


@dataclass(frozen=True)
class DatasetFiles:
    prefix: str

    @classmethod
    def named_by(cls, path: str) -> "DatasetFiles":
        """`path` is the prefix, or either file of the pair."""
        stem, suffix = os.path.splitext(path)
        return cls(stem) if suffix in (".bin", ".idx") and not cls(path).exists() else cls(path)

    @property
    def bin(self) -> str:
        return self.prefix + ".bin"

    @property
    def idx(self) -> str:
        return self.prefix + ".idx"

    @property
    def meta(self) -> str:
        return self.prefix + ".meta.json"

    @property
    def tokenizer(self) -> str:
        return self.prefix + ".tokenizer.json"

    @property
    def all(self) -> tuple[str, ...]:
        """The index comes last: without it the others are not a dataset."""
        return (self.tokenizer, self.meta, self.bin, self.idx)

    def exists(self) -> bool:
        """Whether the .bin or the .idx file exists."""
        return os.path.lexists(self.bin) or os.path.lexists(self.idx)


def is_dataset(path: str) -> bool:
    """Whether `path` means a .bin/.idx pair, whole or not.

    A file or folder may share the pair's prefix: `wiki` beside `wiki.bin`. The pair wins if it is whole.
    """
    files = DatasetFiles.named_by(path)
    if files.prefix == path and os.path.exists(path):
        return os.path.exists(files.bin) and os.path.exists(files.idx)
    return files.exists()
