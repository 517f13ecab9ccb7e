"""From the paths in the `data` section to corpora."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from megadeep.config.data import DataConfig, Location
from megadeep.data.corpus import Corpus, from_pair, from_text, from_token_file
from megadeep.data.shards import ShardFiles, find_shards
from megadeep.data.text.direct import read_direct, wrong_kind
from megadeep.data.text.reading import ReadOptions
from megadeep.data.tokenizer.core import Tokenizer, token_name
from megadeep.data.tokenizer.loading import use_chat_template
from megadeep.errors import UserError, blaming

FEW_SHARDS = 64
"""With more shards than this, opening checks less and uses threads, as each read may wait for a server."""
_THREADS = 16


def open_sources(
    locations: Sequence[tuple[str, Location]], config: DataConfig, tokenizer: Tokenizer, *, pairs: bool
) -> list[list[Corpus]]:
    """Opens the shards of each (config key, location). A location that holds text is one shard.

    `pairs`: whether the model takes sentence pairs or running text. The other kind is refused.
    """
    found = []
    for key, location in locations:
        with blaming(key):
            found.append(find_shards(location, config.token_dtype is not None))
    shards = [(key, shard) for (key, _), each in zip(locations, found, strict=True) for shard in each]
    stored = _open_shards(shards, config, pairs)
    _take_markers(tokenizer, stored)
    _take_chat_template(tokenizer, stored, config.chat_template)

    keys = config.pair_keys if pairs else (config.key,)
    options = ReadOptions(
        keys,
        encoding=config.encoding,
        format=config.format,
        special_tokens=config.special_tokens,
        has_own_template=config.chat_template is not None,
    )
    unclaimed, sources = iter(stored), []
    for (key, location), each in zip(locations, found, strict=True):
        if each:
            sources.append([next(unclaimed) for _ in each])
            continue
        with blaming(key):
            text = read_direct(location, tokenizer, options)
        sources.append([from_text(str(location), text, tokenizer.record, pairs=pairs)])
    return sources


def _open_shards(shards: Sequence[tuple[str, ShardFiles]], config: DataConfig, pairs: bool) -> list[Corpus]:
    few = len(shards) <= FEW_SHARDS

    def opened(shard: tuple[str, ShardFiles]) -> Corpus:
        key, files = shard
        with blaming(key):
            if isinstance(files, str):
                corpus = from_token_file(files, config.token_dtype)
            else:
                corpus = from_pair(files, check_index=few)
            if (corpus.pairs is not None) != pairs:
                raise wrong_kind(corpus.name, pairs)
        return corpus

    with ThreadPoolExecutor(_THREADS, thread_name_prefix="megadeep-open") as threads:
        return list(map(opened, shards) if few else threads.map(opened, shards))


def _take_markers(tokenizer: Tokenizer, stored: Sequence[Corpus]) -> None:
    """Gives the tokenizer the start and end tokens of the prepared datasets, which must all agree."""
    same = [
        (corpus, corpus.tokenizer)
        for corpus in stored
        if corpus.tokenizer and corpus.tokenizer.fingerprint == tokenizer.record.fingerprint
    ]
    ends = {record.end_id: corpus.name for corpus, record in same}
    starts = {record.start_id: corpus.name for corpus, record in same if _shows_start(corpus)}
    for verb, found, advice in (("end", ends, "--end-token"), ("start", starts, "--tokenizer")):
        if len(found) > 1:
            listed = " and ".join(f"{token_name(token)} in {path}" for token, path in found.items())
            raise UserError(f"documents {verb} with {listed}; prepare them with the same {advice}")
    record = tokenizer.record
    end, start = next(iter(ends), record.end_id), next(iter(starts), record.start_id)
    tokenizer.record = replace(record, end_id=end, start_id=start)


def _shows_start(corpus: Corpus) -> bool:
    """Whether a corpus follows the tokenizer's start token. Pairs have none, and chats write their own."""
    return corpus.pairs is None and not (corpus.is_templated and corpus.tokenizer and corpus.tokenizer.chat)


def _take_chat_template(tokenizer: Tokenizer, stored: Sequence[Corpus], file: str | None) -> None:
    """Gives the tokenizer the chat template that the data is rendered with, so that checkpoints keep it."""
    records = {}
    if file is not None:
        with blaming("data.chat_template"):
            use_chat_template(tokenizer, file)
        records["data.chat_template"] = tokenizer.record
    for corpus in stored:
        if corpus.is_templated and corpus.tokenizer and corpus.tokenizer.chat:
            records[corpus.name] = corpus.tokenizer
    for name, record in records.items():
        first, chosen = next(iter(records.items()))
        if record.chat_template != chosen.chat_template:
            raise UserError(f"{first} and {name} have different chat templates; prepare them with the same")
        tokenizer.record = tokenizer.record.chatting_as(chosen)
