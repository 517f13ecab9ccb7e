"""All that decides the order of a run's samples, as checkpoints store it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from megadeep.data.content import Content
from megadeep.data.sampling.blend import Blend
from megadeep.data.sampling.deck import Deck
from megadeep.data.sampling.lanes import LaneDeck
from megadeep.data.sampling.outlook import Outlook
from megadeep.data.tasks.span import Task
from megadeep.errors import UserError

AnyDeck = Deck | LaneDeck


@dataclass(frozen=True)
class ShardPosition:
    content: Content
    cut: int
    """The first slot of the validation share. The slots before it are training data."""
    cut_token: int
    valid_share: float = 0.0
    parts: tuple[Content, ...] = ()
    """Its text files, if there are several."""
    origins: tuple[str, ...] = ()
    epoch: int = 0
    """The number that keys the present epoch's shuffle."""
    decks: tuple[AnyDeck, ...] = ()
    """The decks that this epoch has begun to read. The slots outside their windows are unread."""
    read: int = 0
    """How many slots have been read, over all epochs."""
    trained: tuple[tuple[int, int], ...] = ()
    """The ranges of tokens that samples were drawn from."""


class PoolShare(NamedTuple):
    """A pool, which is a number of consecutive shards that go through their epochs together."""

    shards: int
    share: str
    """The pool's share of the samples, as an exact fraction."""


@dataclass(frozen=True)
class DataSchedule:
    start: int
    """The sample number at which the data last changed. `shards` holds the positions at that moment."""
    seed: int
    length: int
    overlap: int
    pools: tuple[PoolShare, ...]
    shards: tuple[ShardPosition, ...]
    absent: tuple[ShardPosition, ...] = ()
    """The shards that were trained on and then taken out of the data."""
    outlook: Outlook | None = None
    """It is None, and is not stored, in a run that must never get lanes."""

    def deals_like(self, other: "DataSchedule") -> bool:
        def settings(schedule: DataSchedule) -> tuple[object, ...]:
            cuts = [(each.content.fingerprint, each.content.slots, each.cut) for each in schedule.shards]
            outlook = schedule.outlook or Outlook()
            return schedule.seed, schedule.length, schedule.overlap, schedule.pools, cuts, outlook

        return settings(self) == settings(other)

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = _JSON.dump_python(self, mode="json", exclude_defaults=True)
        return stored

    @staticmethod
    def from_json(stored: Any) -> "DataSchedule":
        try:
            return _JSON.validate_python(stored)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, ["data.order", *first["loc"]]))
            raise UserError(f"the stored data position is not valid at {place}: {first['msg']}") from None


_JSON = TypeAdapter(DataSchedule)


def new_position(task: Task, cut: int, valid_share: float) -> ShardPosition:
    corpus = task.corpus
    ends = accumulate(part.tokens for part in corpus.parts)
    bounds = pairwise([0, *map(task.slots_before, ends)])
    parts = (
        replace(part, slots=stop - start) for part, (start, stop) in zip(corpus.parts, bounds, strict=True)
    )
    content, origins = replace(corpus.content, slots=task.slots), tuple(sorted(corpus.origins))
    return ShardPosition(content, cut, task.tokens(0, cut)[1], valid_share, tuple(parts), origins)


def pool_shares(weights: Sequence[float | None], shards: Sequence[int]) -> tuple[PoolShare, ...]:
    """Groups the shards into pools: one for each weighted source, or one for all if there are no weights."""
    if not any(weights):
        return (PoolShare(sum(shards), "1"),)
    shares = Blend([weight for weight in weights if weight]).shares
    return tuple(PoolShare(count, str(share)) for count, share in zip(shards, shares, strict=True))
