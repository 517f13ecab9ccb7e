"""The validation data by name: each separate set, and each source of a blend."""

import os
from collections import Counter
from collections.abc import Sequence

from megadeep.config.data import BUILTIN_PREFIX, DataConfig, Location

_SOURCES_AT_FULL_SIZE = 8


def source_names(config: DataConfig) -> list[str]:
    """Names each source by its file name without suffixes, or by its whole path if two names would clash."""
    if not isinstance(config.train, tuple):
        return [""]
    paths = [source.path for source in config.sources]
    uses = Counter([*map(_short_name, paths), *config.valid_sets])
    return [name if uses[name := _short_name(path)] == 1 else str(path) for path in paths]


def source_cap(config: DataConfig, sources: Sequence[object]) -> int | None:
    """Returns the most sequences that an evaluation reads of each source, so that many cost no more."""
    cap = config.valid_samples
    return cap and max(1, min(cap, cap * _SOURCES_AT_FULL_SIZE // len(sources)))


def _short_name(path: Location) -> str:
    file = path.removeprefix(BUILTIN_PREFIX) if isinstance(path, str) else path.source
    while any(char in os.path.basename(file) for char in "*?"):
        file = os.path.dirname(file)
    return os.path.basename(file).partition(".")[0] or file
