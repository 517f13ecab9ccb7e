"""The schedule of a checkpoint that stores none: it has read one order from sample 0 on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megadeep.config.data import DataConfig
from megadeep.data.content import Content, checksum
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.data.sampling.schedule import DataSchedule, ShardPosition, pool_shares
from megadeep.data.tasks.span import Task

_MOST_TOKENS_SUMMED = 2**28


def stored_schedule(
    saved_data: dict[str, Any], saved_config: dict[str, Any], tasks: Sequence[Task]
) -> DataSchedule:
    """`tasks` are those of this start, which supply what the first release did not store."""
    if "order" in saved_data:
        return DataSchedule.from_json(saved_data["order"])
    config = DataConfig.model_validate(saved_config["data"])
    share = config.valid_share
    unit = "pairs" if "pairs" in saved_data["train"][0] else "tokens"
    by_content = {task.corpus.content.fingerprint: task for task in tasks}
    by_name = {task.corpus.name: task for task in tasks}
    shards = []
    for number, (source, saved) in enumerate(zip(config.sources, saved_data["train"], strict=True)):
        fingerprint, cut = saved["fingerprint"], saved[unit]
        slots = cut + (saved_data["valid"][number][unit] if share else 0)
        # The tokens of pairs were not counted: `with_token_counts` does that when they are found.
        tokens, cut_token = (slots, cut) if unit == "tokens" else (0, 0)
        content = Content(fingerprint, tokens, slots=slots)
        name = str(source.path)
        task = by_name.get(name) or by_name.get(name.removesuffix(".bin").removesuffix(".idx"))
        if fingerprint not in by_content and task and slots <= task.slots:
            tokens = task.tokens(0, slots)[1]
            if _began_as(task, tokens, fingerprint):
                content = replace(Content.of(task.corpus.tokens, fingerprint, tokens), slots=slots)
                cut_token = task.tokens(0, cut)[1]
        shards.append(ShardPosition(content, cut, cut_token, share))
    length = config.seq_len if unit == "tokens" else 1
    overlap = int(saved_config["model"]["arch"] == "decoder")
    pools = pool_shares([source.weight for source in config.sources], [1] * len(shards))
    return DataSchedule(0, saved_config["run"]["seed"], length, overlap, pools, tuple(shards))


def with_token_counts(shard: ShardPosition, task: Task) -> ShardPosition:
    """For a shard that has been found to be `task`'s corpus."""
    if shard.content.tokens:
        return shard
    trained = (task.tokens(0, task.cut(shard.valid_share)),) if shard.trained else ()
    return replace(shard, content=replace(shard.content, tokens=len(task.corpus.tokens)), trained=trained)


def _began_as(task: Task, count: int, fingerprint: str) -> bool:
    """Whether the corpus is one of `count` tokens with that fingerprint, and more after them."""
    tokens, tokenizer = task.corpus.tokens, task.corpus.tokenizer
    if tokenizer is None:
        return probed_fingerprint(tokens, count) == fingerprint
    if count > _MOST_TOKENS_SUMMED:
        return False
    # Text that is appended to a text file takes the place of its end token.
    return checksum(tokens, count - 1, np.array(tokenizer.end_id, tokens.dtype).tobytes()) == fingerprint
