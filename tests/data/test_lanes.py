"""Phases that change data.seq_len, judged by the text that comes out."""

import json
import math
import random
from itertools import pairwise

import numpy as np
import pytest

from megadeep.data import IGNORE
from megadeep.data.content import Content
from megadeep.data.sampling.lanes import LaneDeck
from megadeep.data.sampling.order import TrainOrder
from megadeep.data.sampling.schedule import DataSchedule, ShardPosition, pool_shares
from tests.data.support import opened, write, write_pair

APART = 10**6  # Each shard's ids count up from a multiple of this.


def counting(folder, number, count):
    ids = range(number * APART, number * APART + count)
    return str(write_pair(folder / f"s{number}", [ids], dtype="int32"))


def targets(data, numbers):
    """The text that these samples predict, with an encoder's masks undone."""
    batch = data.train.batch(numbers)
    return np.where(batch.targets == IGNORE, batch.inputs, batch.targets)


def resumed(data, earlier, position):
    return data.continued(json.loads(json.dumps(earlier.identity)), position) if earlier else data


def phases(train, lengths, samples, **keys):
    """Yields each phase's data and sample numbers."""
    data, position = None, 0
    for number, (length, count) in enumerate(zip(lengths, samples, strict=True)):
        fresh = opened(train, seq_len=length, valid=0, **keys).planned_for(lengths[number + 1 :])
        data = resumed(fresh, data, position)
        yield data, range(position, position + count)
        position += count


def until_a_repeat(rows):
    """How many tokens come before the first sample that repeats one."""
    seen = set()
    for row in rows:
        if not seen.isdisjoint(row):
            return len(seen)
        seen.update(row)
    raise AssertionError("the epoch did not end")


def bound(tokens, lengths, shards=1):
    """The most tokens that the manual lets an epoch skip."""
    lane = max(lengths) * min(32, math.isqrt(tokens // max(lengths)))
    return (tokens // lane + shards) * sum(lengths) + shards * lengths[0]


@pytest.mark.parametrize("seed", range(12))
def test_no_token_repeats_before_nearly_all_of_its_source_is_read(tmp_path, seed):
    pick = random.Random(seed)
    lengths = [pick.randint(5, 40) for _ in range(pick.randint(2, 4))]
    sizes = [[pick.randint(4000, 9000) for _ in range(count)] for count in (1, 3)]
    for source, shards in enumerate(sizes):
        for shard, size in enumerate(shards):
            counting(tmp_path / str(source), 4 * source + shard, size)
    train = [{"path": str(tmp_path / str(n)), "weight": weight} for n, weight in enumerate((1, 3))]
    samples = [pick.randint(1, 4000 // length) for length in lengths[:-1]] + [40_000 // lengths[-1]]
    found = phases(train, lengths, samples, seed=seed, vocab_size=8 * APART)
    rows = [row for data, numbers in found for row in targets(data, numbers).tolist()]
    assert all(row == list(range(row[0], row[-1] + 1)) for row in rows)
    for source, shards in enumerate(sizes):
        read = until_a_repeat(row for row in rows if row[0] // (4 * APART) == source)
        assert sum(shards) - read <= bound(sum(shards), lengths, len(shards))


def test_an_encoder_repeats_nothing_and_the_log_says_what_is_skipped(tmp_path):
    found = list(phases(counting(tmp_path, 0, 9000), [8, 27], [401, 300], arch="encoder"))
    read = until_a_repeat(row for data, numbers in found for row in targets(data, numbers).tolist())
    assert 9000 - read <= bound(9000, [8, 27])
    assert f"leaves {1 - read / 9000:.1%} of {tmp_path / 's0'} unread" in found[1][0].notices[-1]
    assert not found[1][0].repeats


def test_whole_epochs_skip_nothing_and_differ(tmp_path):
    data = opened(counting(tmp_path, 0, 4005), valid=0).planned_for([12])
    first, second = (targets(data, range(start, start + 1001))[:, 0].tolist() for start in (0, 1001))
    assert sorted(first) == sorted(second) == list(range(1, 4005, 4))
    assert len(set(first[:100]) & set(second[:100])) < 60


@pytest.mark.parametrize("later", [[], [8, 8], [4, 2]])
def test_lengths_that_each_divide_the_one_before_keep_the_plain_order(tmp_path, later):
    data = opened(counting(tmp_path, 0, 900), seq_len=8)
    assert (targets(data.planned_for(later), range(50)) == targets(data, range(50))).all()


def test_a_new_seed_changes_the_order_and_skips_nothing(tmp_path):
    path = counting(tmp_path, 0, 4005)
    data, read = None, []
    for seed, (start, stop) in enumerate(pairwise([0, 7, 9, 500, 995, 1001])):
        earlier, data = data, resumed(opened(path, valid=0, seed=seed).planned_for([12]), data, start)
        read += targets(data, range(start, stop)).ravel().tolist()
        if stop - start > 100:
            assert (targets(data, range(start, stop)) != targets(earlier, range(start, stop))).mean() > 0.5
    assert sorted(read) == list(range(1, 4005))


def test_a_folder_that_loses_a_file_keeps_its_place_in_the_others(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.txt", name * 3000)
    first = opened(tmp_path, valid=0).planned_for([10])
    (tmp_path / "b.txt").unlink()
    second = resumed(opened(tmp_path, valid=0, seq_len=10), first, 700)
    before = [first.train.order.locate(number)[1] for number in range(700)]
    kept = [slot - 3001 * (slot > 3001) for slot in before if slot <= 2997 or slot >= 6002]
    after = [second.train.order.locate(number)[1] for number in range(700, 1400)]
    rows = [range(slot, slot + 4) for slot in kept] + [range(slot, slot + 10) for slot in after]
    assert 6002 - until_a_repeat(rows) <= bound(9003, [4, 10], shards=3)


def test_a_phase_that_is_added_at_a_resume_gets_lanes_from_the_next_epoch_on(tmp_path):
    path = counting(tmp_path, 0, 4001)
    added = resumed(opened(path, valid=0).planned_for([12]), opened(path, valid=0), 300)
    assert resumed(opened(path, valid=0, seq_len=12), added, 600).repeats
    longer = resumed(opened(path, valid=0, seq_len=12), added, 1300)
    rows = targets(added, range(1000, 1300)).tolist() + targets(longer, range(1300, 1700)).tolist()
    assert not longer.repeats
    assert 4000 - until_a_repeat(rows) <= bound(4000, [4, 12])


@pytest.mark.parametrize("lengths", [(4096, 32768, 131072), (256, 384, 1000, 4096)])
def test_trillions_of_tokens_are_well_shuffled_and_little_is_skipped(lengths):
    tokens = 15 * 10**12
    shard = ShardPosition(Content("x", tokens, slots=tokens), tokens, tokens)
    schedule = DataSchedule(0, 0, lengths[0], 1, pool_shares([None], [1]), (shard,)).planned_for(lengths[1:])
    order, position = TrainOrder(schedule), tokens // 2 // lengths[0]
    slots = np.array([order.locate(number)[1] for number in range(position, position + 2000)])
    assert np.diff(np.sort(slots)).min() > 4 * lengths[0]
    assert abs(np.corrcoef(slots[:-1], slots[1:])[0, 1]) < 0.1
    assert np.histogram(slots, bins=10, range=(0, tokens))[0].min() > 150

    [deck], read = order.positions(position)[0].decks, position * lengths[0]
    for length in lengths[1:]:
        deck, read = deck.reshuffled(0, length).after(10**7), read + 10**7 * length
    assert 0 <= tokens - read - deck.unread * lengths[-1] <= bound(tokens, lengths) < 0.045 * tokens


@pytest.mark.parametrize("seed", range(3))
def test_a_deck_of_any_size_deals_each_slot_of_its_window_at_most_once(seed):
    pick = random.Random(seed)
    for key in range(30):
        rows, length = pick.randint(1, 60), pick.randint(1, 9)
        deck, seen = LaneDeck.new(5, rows, length, key, length * pick.randint(1, 12)), set()
        for _ in range(5):
            count = pick.choice([deck.unread, *(pick.randint(0, deck.unread // 2) for _ in range(5))])
            slots = [deck.slot(number) + step for number in range(count) for step in range(deck.length)]
            assert len(set(slots) - seen) == len(slots)
            assert set(slots) <= set(range(*deck.window))
            seen.update(slots)
            deck = deck.after(count).reshuffled(key + 1, pick.choice([deck.length, pick.randint(1, 9)]))
            deck = deck.within(deck.window[0] + pick.choice([0, 0, 3]), deck.window[1]) or deck
