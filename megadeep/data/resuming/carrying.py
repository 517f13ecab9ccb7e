"""Transfers each shard's position from a checkpoint's data to the data that the run resumes with."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from megadeep import rng
from megadeep.data.content import Content
from megadeep.data.resuming.matching import Match, files_of, find_matches
from megadeep.data.sampling.schedule import AnyDeck, DataSchedule, ShardPosition, new_position
from megadeep.data.tasks.span import Task
from megadeep.errors import UserError


class Stretch(NamedTuple):
    """Consecutive files of an old shard that are consecutive in a new one too."""

    old: ShardPosition
    token: int
    tokens: int
    slot: int
    slots: int
    new_token: int
    edited: bool

    def trained(self) -> list[tuple[int, int]]:
        """Returns the ranges of its tokens that samples were drawn from, as positions in the new shard."""
        shift, end = self.new_token - self.token, self.token + self.tokens
        clipped = ((max(start, self.token), min(stop, end)) for start, stop in self.old.trained)
        return [(start + shift, stop + shift) for start, stop in clipped if start < stop]


@dataclass
class Carried:
    """The shards' positions after a resume, and the changes that the log must report."""

    shards: list[ShardPosition] = field(default_factory=list)
    absent: list[ShardPosition] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)
    """For each shard, the slots that this epoch has read and will read again."""
    passed_over: list[int] = field(default_factory=list)
    """For each shard, the unread slots that this epoch loses to samples of a new length."""
    new: list[str] = field(default_factory=list)
    grown: list[str] = field(default_factory=list)
    less_validation: list[str] = field(default_factory=list)
    rearranged: list[str] = field(default_factory=list)
    """The shards that hold input files which were trained on, at unknown positions."""


def carry(old: Sequence[ShardPosition], fresh: DataSchedule, tasks: Sequence[Task], reseed: bool) -> Carried:
    """Moves the checkpoint's positions, `old`, onto `fresh`, the present data with nothing read yet."""
    matches = find_matches(old, fresh.shards, [task.corpus.tokens for task in tasks])
    stretches = stretches_of(matches, old, tasks)
    known = [match for match in matches if match.kind != "edited"]
    kinds = {match.new[:2]: match for match in known}
    by_shard: dict[int, list[Match]] = defaultdict(list)
    for match in known:
        by_shard[match.new.shard].append(match)
    trained_in: dict[str, list[int]] = defaultdict(list)
    for number, shard in enumerate(old):
        for origin in shard.origins if shard.trained else ():
            trained_in[origin].append(number)
    carried = Carried(absent=list(_left_over(old, known)))
    for number, (shard, task) in enumerate(zip(fresh.shards, tasks, strict=True)):
        moved = _with_cut(shard, stretches[number], task)
        if moved.cut != shard.cut:
            carried.less_validation.append(task.corpus.name)
        key = rng.key(fresh.seed, "unread", number)
        moved, repeated, passed_over = _with_decks(moved, stretches[number], task, key, reseed)
        carried.shards.append(moved)
        carried.repeated.append(repeated)
        carried.passed_over.append(passed_over)

        if _hides_trained_files(shard, by_shard[number], old, trained_in):
            if shard.valid_share:
                raise UserError(
                    f"data.valid={shard.valid_share}: {task.corpus.name} holds files that the run has "
                    "trained on, in another arrangement, so its end may be trained text. Prepare them in "
                    "the old order, with new files last; or set data.valid to a path, or to 0"
                )
            carried.rearranged.append(task.corpus.name)

        first = kinds.get((number, 0))
        by_file = shard.parts and not (first and first.new.whole)
        names = task.corpus.files if by_file else [task.corpus.name]
        for name, file in zip(names, files_of(number, shard), strict=False):
            if not (found := kinds.get(file[:2])):
                carried.new.append(name)
            elif found.kind == "grown" and found.new.content.tokens > found.old.content.tokens:
                carried.grown.append(name)
    return carried


def _hides_trained_files(
    shard: ShardPosition,
    found: Sequence[Match],
    old: Sequence[ShardPosition],
    trained_in: dict[str, list[int]],
) -> bool:
    """Whether more of its input files were trained on than were `found` in it.

    `trained_in` gives for each origin the numbers of the `old` shards that hold it.
    """
    whole = {old[match.old.shard].content.fingerprint for match in found if match.old.whole}
    hidden = [
        old[number]
        for origin in shard.origins
        for number in trained_in.get(origin, ())
        if old[number].content.fingerprint not in whole
    ]
    if shard.parts and all(was.parts for was in hidden):  # Both are folders of text, and known file by file.
        return False
    return len(hidden) > sum(not match.old.whole for match in found)


def refuse_trained(
    old: Sequence[ShardPosition], absent: Sequence[ShardPosition], tasks: Sequence[Task]
) -> None:
    """Refuses new validation shards, `tasks`, that hold text which the run has trained on.

    `absent` are those of the `old` training shards that have been removed from the data.
    """
    gone = {shard.content.fingerprint for shard in absent}
    trained = [shard for shard in old if shard.trained]
    origins = {origin for shard in trained for origin in shard.origins}
    new = [new_position(task, task.slots, 0.0) for task in tasks]
    stretches = stretches_of(
        find_matches(trained, new, [task.corpus.tokens for task in tasks]), trained, tasks
    )
    for number, task in enumerate(tasks):
        # Files may share a header or a footer. But if the trained one is gone too, this was cut from it.
        alike = (
            each for each in stretches[number] if not each.edited or each.old.content.fingerprint in gone
        )
        seen = any(each.trained() for each in alike)
        if seen or task.corpus.origins & origins:
            raise UserError(
                f"data.valid: {task.corpus.name} holds text that the run has trained on; "
                "validation data must be separate"
            )


def stretches_of(
    matches: Iterable[Match], old: Sequence[ShardPosition], tasks: Sequence[Task]
) -> dict[int, list[Stretch]]:
    """Joins adjacent matches into stretches, and returns each new shard's stretches in order."""
    by_shard: dict[int, list[Stretch]] = defaultdict(list)
    for was, now, kind in matches:
        shard = _with_token_counts(old[was.shard], tasks[now.shard])
        content = shard.content if was.whole else was.content
        tokens = min(content.tokens, now.content.tokens)
        this = Stretch(shard, was.token, tokens, was.slot, content.slots, now.token, kind == "edited")
        if this.edited and content.tail == now.content.tail:  # So the trained part is counted from the end.
            spare, new_spare = content.tokens - tokens, now.content.tokens - tokens
            this = this._replace(token=was.token + spare, new_token=now.token + new_spare)
        earlier = by_shard[now.shard]
        if earlier and _follows(earlier[-1], this):
            last = earlier.pop()
            this = last._replace(tokens=last.tokens + this.tokens, slots=last.slots + this.slots)
        earlier.append(this)
    return by_shard


def _with_token_counts(shard: ShardPosition, task: Task) -> ShardPosition:
    """Fills in a shard's size in tokens from the matching `task`, if the checkpoint did not record it."""
    if shard.content.tokens:
        return shard
    trained = (task.tokens(0, task.cut(shard.valid_share)),) if shard.trained else ()
    return replace(shard, content=replace(shard.content, tokens=len(task.corpus.tokens)), trained=trained)


def _follows(last: Stretch, this: Stretch) -> bool:
    adjacent = (last.token + last.tokens, last.new_token + last.tokens) == (this.token, this.new_token)
    return last.old is this.old and adjacent and last.edited == this.edited


def _with_cut(shard: ShardPosition, stretches: Sequence[Stretch], task: Task) -> ShardPosition:
    """Moves the start of the validation share, if needed, past the last token that was trained on."""
    trained = tuple(each for stretch in stretches for each in stretch.trained())
    cut = max([shard.cut, *(task.slots_before(stop) for _, stop in trained)])
    before = max((stretch.old.valid_share for stretch in stretches if stretch.old.trained), default=1.0)
    if cut > shard.cut and shard.valid_share > before:
        raise UserError(
            f"data.valid={shard.valid_share} would validate on text that the run has trained on: "
            f"{(cut - shard.cut) / (task.slots - shard.cut):.0%} of that share of {task.corpus.name}. "
            f"Keep data.valid at {before} or below, or give it the path of separate data"
        )
    return replace(shard, cut=cut, cut_token=task.tokens(0, cut)[1], trained=trained)


def _with_decks(
    shard: ShardPosition, stretches: Sequence[Stretch], task: Task, key: int, reseed: bool
) -> tuple[ShardPosition, int, int]:
    """Gives a shard the shuffles that its old stretches had begun.

    Also returns how many slots will repeat, because their samples cannot be cut to the new length, and how
    many unread ones the new length passes over.
    """
    decks: list[AnyDeck] = []
    read = repeated = passed_over = epoch = 0
    for stretch in (stretch for stretch in stretches if not stretch.edited):
        old, stop = stretch.old, stretch.slot + stretch.slots
        epoch = max(epoch, old.epoch)
        read += old.read * max(0, min(stop, old.cut) - stretch.slot) // old.cut
        start = task.slots_before(stretch.new_token)
        slots = task.slots_before(stretch.new_token + stretch.tokens) - start  # Other pairs may fit now.
        if slots == stretch.slots:
            stop = min(stop, stretch.slot + shard.cut - task.overlap - start)
        for deck in filter(
            None, (deck.within(stretch.slot, stop, start - stretch.slot) for deck in old.decks)
        ):
            if slots != stretch.slots or not deck.can_be_cut_to(task.length):
                taken = deck.window[1] - deck.window[0] - deck.unread * deck.length
                repeated += math.ceil(taken * min(1, slots / stretch.slots))  # An estimate if fewer fit.
            elif reseed or deck.length != task.length:
                decks.append(deck.reshuffled(key, task.length))
                passed_over += max(0, deck.unread * deck.length - decks[-1].unread * task.length)
            else:
                decks.append(deck)
    # Under the old key, rows of nearly the old length would come in nearly the old order.
    return replace(shard, epoch=epoch + bool(repeated), decks=tuple(decks), read=read), repeated, passed_over


def _left_over(old: Sequence[ShardPosition], matches: Sequence[Match]) -> Iterable[ShardPosition]:
    """Yields the positions of trained shards and files that have been removed from the data.

    If only some of a shard's files are gone, the others stay as blank entries, which keep the offsets right.
    """

    def blank(content: Content) -> Content:
        return Content("", content.tokens, slots=content.slots)

    gone = {match.old.shard for match in matches if match.old.whole}
    found = {match.old[:2] for match in matches}
    for number, shard in enumerate(old):
        if number in gone or not shard.trained:
            continue
        files = list(files_of(number, shard))
        parts = tuple(blank(file.content) if file[:2] in found else file.content for file in files)
        if not any(file[:2] in found for file in files):
            yield shard
        elif any(part.fingerprint for part in parts):
            yield replace(shard, content=blank(shard.content), parts=parts)
