"""The order of samples, as arithmetic on counts. It does not know what a sample holds."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise

from megadeep import rng
from megadeep.data.sampling.blend import Blend
from megadeep.data.sampling.deck import Deck
from megadeep.data.sampling.lanes import LaneDeck, lane_length
from megadeep.data.sampling.outlook import Outlook
from megadeep.data.sampling.schedule import AnyDeck, DataSchedule, ShardPosition

Ranges = Sequence[Sequence[int]]
"""Ranges of sample numbers that do not overlap, each a start and a stop."""


class TrainOrder:
    """The endless order of training samples. A shard gives each sample once an epoch, freshly shuffled."""

    def __init__(self, schedule: DataSchedule) -> None:
        self.schedule = schedule
        self.sizes = [(shard.cut - schedule.overlap) // schedule.length for shard in schedule.shards]
        self._blend = Blend([Fraction(pool.share) for pool in schedule.pools])
        bounds = accumulate((pool.shards for pool in schedule.pools), initial=0)
        sure = self._blend.counts(max(0, (schedule.outlook or Outlook()).until - schedule.start))
        pools = zip(pairwise(bounds), sure, strict=True)
        self._pools = [_Pool(schedule, range(*shards), self.sizes, count) for shards, count in pools]

    @property
    def shares(self) -> list[Fraction]:
        """Each shard's share of the samples, over whole epochs."""
        pools = zip(self._pools, self._blend.shares, strict=True)
        return [share * part for pool, share in pools for part in pool.by_size.shares]

    def locate(self, number: int) -> tuple[int, int]:
        """The shard of sample `number`, and the slot at which the sample starts.

        A number from before the schedule's start gives some training sample, not the one that it gave then.
        """
        if number < 0:
            raise IndexError(f"sample numbers start at 0, not {number}")
        start = self.schedule.start
        pool, drawn = self._blend.locate(number - start if number >= start else number)
        return self._pools[pool].locate(drawn)

    def slots_read(self, samples: int, skipped: Ranges = ()) -> list[int]:
        """How much of each shard has been trained on when the run's count of samples is `samples`."""
        counts = self._counts(samples)
        for start, stop in skipped:
            before, after = self._counts(min(start, samples)), self._counts(min(stop, samples))
            counts = [count - (end - begin) for count, begin, end in zip(counts, before, after, strict=True)]
        shards = zip(self.schedule.shards, counts, strict=True)
        return [shard.read + count * self.schedule.length for shard, count in shards]

    def positions(self, samples: int, skipped: Ranges = ()) -> list[ShardPosition]:
        """Where each shard stands when the run's count of samples is `samples`."""
        moved = [shard for pool, drawn in self._drawn(samples) for shard in pool.positions(drawn)]
        return [
            replace(shard, read=read, trained=_trained_to_cut(shard) if count else shard.trained)
            for shard, count, read in zip(
                moved, self._counts(samples), self.slots_read(samples, skipped), strict=True
            )
        ]

    def _counts(self, samples: int) -> list[int]:
        return [count for pool, drawn in self._drawn(samples) for count in pool.counts(drawn)]

    def _drawn(self, samples: int) -> Iterator[tuple["_Pool", int]]:
        return zip(self._pools, self._blend.counts(max(0, samples - self.schedule.start)), strict=True)


def _trained_to_cut(shard: ShardPosition) -> tuple[tuple[int, int], ...]:
    """Marks all tokens up to the cut as trained, and any later pairs that another seq_len trained on."""
    return ((0, max([shard.cut_token, *(stop for _, stop in shard.trained)])),)


class _Pool:
    """Shards that go through their epochs together: first the rest of the current one, then whole ones."""

    def __init__(self, schedule: DataSchedule, shards: range, sizes: Sequence[int], sure: int) -> None:
        """`sure` is how many samples it will give before the data settings change."""
        self._schedule, self._shards, self._sizes = schedule, shards, sizes
        self._outlook = schedule.outlook or Outlook()
        self._size = sum(sizes[shard] for shard in shards)
        self.by_size = Blend([sizes[shard] for shard in shards])
        self._decks = [
            (shard, deck) for shard in shards for deck in self._present_epoch(shard) if deck.unread
        ]
        self._unread = sum(deck.unread for _, deck in self._decks)
        self._by_unread = Blend([deck.unread for _, deck in self._decks])
        dealt = self._dealt(min(sure, self._unread))
        self._decks = [(shard, self._laid_out(deck, count)) for shard, deck, count in dealt]
        # The later epochs that end before the change, and each shard's samples in the one that does not.
        self._whole_epochs, rest = divmod(max(0, sure - self._unread), self._size)
        self._in_last_epoch = dict(zip(shards, self.by_size.counts(rest), strict=True))

    def locate(self, drawn: int) -> tuple[int, int]:
        if drawn < self._unread:
            number, place = self._by_unread.locate(drawn)
            shard, deck = self._decks[number]
        else:
            epochs, drawn = divmod(drawn - self._unread, self._size)
            number, place = self.by_size.locate(drawn)
            shard = self._shards[number]
            deck = self._later_epoch(shard, epochs + 1)
        return shard, deck.slot(place)

    def counts(self, drawn: int) -> list[int]:
        counts = self.by_size.counts(max(0, drawn - self._unread))
        for shard, _, count in self._dealt(min(drawn, self._unread)):
            counts[shard - self._shards.start] += count
        return counts

    def positions(self, drawn: int) -> list[ShardPosition]:
        """Returns where each shard stands after `drawn` samples.

        An epoch ends only with the next one's first sample, so text added just before that still joins it.
        """
        was = self._schedule.shards
        if drawn <= self._unread:
            decks = {shard: [deck for deck in was[shard].decks if not deck.unread] for shard in self._shards}
            for shard, deck, count in self._dealt(drawn):
                decks[shard] += [deck.after(count)] if count or deck.begun else []
            return [replace(was[shard], decks=tuple(decks[shard])) for shard in self._shards]
        epochs, last = divmod(drawn - self._unread - 1, self._size)
        return [
            replace(
                was[shard],
                epoch=was[shard].epoch + epochs + 1,
                decks=(self._later_epoch(shard, epochs + 1).after(count),) if count else (),
            )
            for shard, count in zip(self._shards, self.by_size.counts(last + 1), strict=True)
        ]

    def _dealt(self, drawn: int) -> list[tuple[int, AnyDeck, int]]:
        counts = self._by_unread.counts(drawn)
        return [(shard, deck, count) for (shard, deck), count in zip(self._decks, counts, strict=True)]

    def _present_epoch(self, shard: int) -> Iterator[AnyDeck]:
        """The decks that are begun, and a new one for each stretch between them."""
        schedule, position = self._schedule, self._schedule.shards[shard]
        yield from position.decks
        start, end = 0, position.cut - schedule.overlap
        for stop, resume in [*sorted(deck.window for deck in position.decks), (end, end)]:
            if (rows := (stop - start) // schedule.length) > 0:
                key = rng.key(schedule.seed, "data", shard, position.epoch, *([start] if start else []))
                yield Deck.new(start, rows, schedule.length, key)
            start = resume

    def _later_epoch(self, shard: int, later: int) -> AnyDeck:
        key = rng.key(self._schedule.seed, "data", shard, self._schedule.shards[shard].epoch + later)
        deck = Deck.new(0, self._sizes[shard], self._schedule.length, key)
        if later <= self._whole_epochs:
            return deck
        return self._laid_out(deck, self._in_last_epoch[shard] if later == self._whole_epochs + 1 else 0)

    def _laid_out(self, deck: AnyDeck, sure: int) -> AnyDeck:
        """Only a deck that a longer sample may find unfinished needs lanes."""
        longest = self._outlook.longest
        if isinstance(deck, Deck) and longest and not deck.begun and sure < deck.unread:
            least = lane_length(self._size * deck.length, longest)
            deck = LaneDeck.new(deck.start, deck.rows, deck.length, deck.rounds[0].key, least)
        return deck.laid_out(sure if longest else deck.unread) if isinstance(deck, LaneDeck) else deck


class ValidationOrder:
    """The order of validation samples: each at most once, shard after shard.

    If `cap` limits their number, each shard gives evenly spaced samples, in proportion to its size.
    """

    def __init__(self, sizes: Sequence[int], names: Sequence[str], cap: int | None) -> None:
        """Quotas are rounded in the order of `names`, so that they do not depend on the shards' order."""
        self.sizes = sizes
        self._quotas = list(sizes)
        if cap is not None and cap < sum(sizes):
            shards = sorted((shard for shard, size in enumerate(sizes) if size), key=names.__getitem__)
            least = int(cap >= len(shards))
            spare = cap - least * len(shards)
            bounds = [0, *accumulate(sizes[shard] - least for shard in shards)]
            for shard, (start, stop) in zip(shards, pairwise(bounds), strict=True):
                self._quotas[shard] = least + stop * spare // bounds[-1] - start * spare // bounds[-1]
        self._starts = [0, *accumulate(self._quotas)]

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, number: int) -> tuple[int, int]:
        """The shard of sample `number`, and the row in it."""
        if not 0 <= number < len(self):
            raise IndexError(f"{number} is outside range({len(self)})")
        shard = bisect_right(self._starts, number) - 1
        return shard, (number - self._starts[shard]) * self.sizes[shard] // self._quotas[shard]
