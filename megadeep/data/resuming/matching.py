"""Finds a checkpoint's shards and files in the data that the run resumes with."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

from megadeep.data.batch import TokenArray
from megadeep.data.content import Content, digest, head_length, stem
from megadeep.data.sampling.schedule import ShardPosition

Kind = Literal["same", "grown", "edited"]


class Located(NamedTuple):
    """A shard, or one text file in it, and where that starts."""

    shard: int
    token: int
    slot: int
    content: Content
    whole: bool


class Match(NamedTuple):
    old: Located
    new: Located
    kind: Kind
    """`grown`: the old tokens are the first of the new. `edited`: the two only end or begin alike."""


def find_matches(
    old: Sequence[ShardPosition], new: Sequence[ShardPosition], tokens: Sequence[TokenArray]
) -> list[Match]:
    """Pairs old shards and files with new ones, at most once each, in the order of `new`.

    `tokens` are those of the new shards.
    """

    def has_grown(was: Content, now: Located) -> bool:
        long_enough = now.content.tokens >= was.tokens
        return long_enough and stem(tokens[now.shard], now.token, was.tokens) == was.stem

    same = partial(_by_equal, key=attrgetter("fingerprint"))
    grown = partial(_by_head, tokens=tokens, accept=has_grown)
    passes: list[tuple[Kind, bool, Callable[..., Iterator[tuple[Located, Located]]]]] = [
        ("same", True, same),
        ("same", False, same),
        ("grown", False, grown),
        ("grown", True, grown),
        ("edited", False, partial(_by_equal, key=attrgetter("tail"))),
        ("edited", False, partial(_by_head, tokens=tokens, accept=lambda *_: True)),
    ]
    matches: list[Match] = []
    for kind, whole, pair_up in passes:
        olds = list(_unmatched(old, [match.old for match in matches], whole))
        news = list(_unmatched(new, [match.new for match in matches], whole))
        matches += [Match(*pair, kind) for pair in pair_up(olds, news)]
    return sorted(matches, key=lambda match: match.new[:2])


def files_of(number: int, shard: ShardPosition) -> Iterator[Located]:
    token = slot = 0
    for content in shard.parts or [shard.content]:
        yield Located(number, token, slot, content, whole=not shard.parts)
        token, slot = token + content.tokens, slot + content.slots


def _unmatched(shards: Sequence[ShardPosition], matched: Sequence[Located], whole: bool) -> Iterator[Located]:
    closed = {each.shard for each in matched if each.whole or whole}
    taken = {(each.shard, each.token) for each in matched}
    for number, shard in enumerate(shards):
        if number not in closed:
            offered = [Located(number, 0, 0, shard.content, True)] if whole else files_of(number, shard)
            yield from (each for each in offered if each.content.fingerprint and each[:2] not in taken)


def _by_equal(
    olds: Sequence[Located], news: Sequence[Located], key: Callable[[Content], str]
) -> Iterator[tuple[Located, Located]]:
    waiting: dict[str, deque[Located]] = defaultdict(deque)
    for old in olds:
        waiting[key(old.content)].append(old)
    return ((same.popleft(), new) for new in news if (same := waiting.get(key(new.content))))


def _by_head(
    olds: Sequence[Located],
    news: Sequence[Located],
    tokens: Sequence[TokenArray],
    accept: Callable[[Content, Located], bool],
) -> Iterator[tuple[Located, Located]]:
    waiting: dict[str, list[Located]] = defaultdict(list)
    for old in olds:
        waiting[old.content.head].append(old)
    lengths = sorted({head_length(old.content.tokens) for old in olds}, reverse=True)
    for new in news if olds else ():
        first = tokens[new.shard][new.token : new.token + min(lengths[0], new.content.tokens)]
        alike = (old for length in lengths for old in waiting.get(digest(first, (0, length)), ()))
        if found := next((old for old in alike if accept(old.content, new)), None):
            waiting[found.content.head].remove(found)
            yield found, new
