"""Which files of token ids a path means: one, or all those of a folder or glob."""

import os
import re
from glob import has_magic

from megadeep.config.data import BUILTIN_PREFIX, Location
from megadeep.data.indexed import raw
from megadeep.data.indexed.files import DatasetFiles, is_dataset
from megadeep.data.text.files import matching, walk
from megadeep.errors import UserError

ShardFiles = DatasetFiles | str
"""A .bin/.idx pair, or the path of a token file with no index."""

# What the tools that write shards leave beside them.
_SIDECAR = re.compile(
    r"(readme|licen[cs]e)(\.(md|rst|txt))?|.*(meta|index|vocab|tokenizer.*)\.json|.*merges\.txt"
    r"|dict\.(.*\.)?txt|meta\.pkl|.*\.(ds\.(index|metadata|loss)|csv\.gz|log)"
    r"|.*(doc|document|sample|shuffle)_(idx|index)\.npy",
    re.IGNORECASE,
)
_TEXT = re.compile(r".*\.(txt|json|jsonl|ndjson|parquet|pq)(\.(gz|zst|bz2|xz))?", re.IGNORECASE)
_VALIDATION = re.compile(r"(^|[._-])(val|valid|validation|test)[._-]", re.IGNORECASE)


def find_shards(location: Location, typed: bool) -> list[ShardFiles]:
    """Lists a location's token files by name, or none if it is text. `typed`: data.token_dtype is set."""
    if not isinstance(location, str) or location.startswith(BUILTIN_PREFIX):
        return []
    if os.path.isfile(location) and not is_dataset(location):
        if location.endswith((".ds.index", ".ds.metadata")):
            raise UserError(f"{location} describes a datatrove file; name that, the .ds file, instead")
        return [location] if location.endswith(raw.SUFFIXES) else []
    if is_dataset(location):
        files = DatasetFiles.named_by(location)
        return [files if location != files.bin else _shard(location)]
    return _among(location, typed)


def _among(location: str, typed: bool) -> list[ShardFiles]:
    matches = [location] if os.path.lexists(location) else matching(location)
    if not matches and has_magic(location):
        matches = matching(location + ".idx")
    found = {path for match in matches for path in (walk(match) if os.path.isdir(match) else [match])}
    paths = sorted(path for path in found if not _SIDECAR.fullmatch(os.path.basename(path)))
    ours = {path: _shard(path) for path in paths if path.endswith((".idx", *raw.SUFFIXES))}
    others = [path for path in paths if path not in ours]
    shards = list(dict.fromkeys(ours.values()))
    if others and not typed and all(isinstance(shard, str) for shard in shards):
        return []  # Text, with perhaps a stray binary file.
    if shards and (text := next(filter(_TEXT.fullmatch, others), None)):
        raise UserError(
            f"{location} holds both token files and text, such as {next(iter(ours))} and {text}; "
            "choose one kind with a glob"
        )
    apart = [path for path in ours if _VALIDATION.search(os.path.basename(path))]
    if os.path.isdir(location) and 0 < len(apart) < len(ours):
        raise UserError(
            f"{location} holds {apart[0]}, which is named like validation data, among other shards; "
            "choose the shards with a glob"
        )
    return shards


def _shard(path: str) -> ShardFiles:
    files = DatasetFiles(path[:-4])
    indexed = path.endswith((".bin", ".idx")) and any(map(os.path.lexists, (files.idx, files.meta)))
    return files if indexed else path
