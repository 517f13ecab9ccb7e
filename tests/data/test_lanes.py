"""Phases that change data.seq_len, judged by the text that comes out."""

import json
import math
import random
from itertools import pairwise

import numpy as np
import pytest

import megadeep
from megadeep.config.programme import programme
from megadeep.data import IGNORE
from megadeep.data.content import Content
from megadeep.data.sampling.lanes import LaneDeck
from megadeep.data.sampling.order import TrainOrder
from megadeep.data.sampling.outlook import Outlook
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
        outlook = Outlook(max(lengths[number:]), position + count) if lengths[number + 1 :] else Outlook()
        fresh = opened(train, seq_len=length, valid=0, **keys).planned_for(outlook)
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


def test_epochs_that_outlast_their_outlook_skip_nothing_and_differ(tmp_path):
    data = opened(counting(tmp_path, 0, 4005), valid=0).planned_for(Outlook(12, 300))
    first, second = (targets(data, range(start, start + 1001))[:, 0].tolist() for start in (0, 1001))
    assert sorted(first) == sorted(second) == list(range(1, 4005, 4))
    assert len(set(first[:100]) & set(second[:100])) < 60


def outlook_of(*changes):
    later = [{"after_step": 10 * number, "set": each} for number, each in enumerate(changes, 1)]
    words = ["data.seq_len=8", "train.global_batch=4", f"phases={json.dumps(later)}"]
    return Outlook.of(programme(megadeep.load_config("tiny", words)), trained=5)


@pytest.mark.parametrize("later", [[], [8, 8], [4, 2]])
def test_lengths_that_each_divide_the_one_before_need_no_lanes(later):
    assert outlook_of(*({"data.seq_len": length} for length in later)) == Outlook()


def test_the_outlook_reaches_to_the_first_phase_that_changes_the_data():
    changes = {"train.global_batch": 8}, {"data.valid": 0}, {"data.seq_len": 40}, {"data.seq_len": 12}
    assert outlook_of(*changes) == Outlook(40, 5 + 10 * 4 + 10 * 8)


def test_epochs_that_end_before_the_change_keep_the_plain_order(tmp_path):
    data = opened(counting(tmp_path, 0, 4001), valid=0)
    planned, plain = (targets(each, range(2300)) for each in (data.planned_for(Outlook(12, 2300)), data))
    assert (planned[:2000] == plain[:2000]).all()
    assert (planned[2000:] != plain[2000:]).mean() > 0.9


def neighbours(data, numbers, within):
    """The share of the samples that follow their neighbour in the text by at most so many samples."""
    times = {start: time for time, start in enumerate(targets(data, numbers)[:, 0].tolist())}
    length = data.train.order.schedule.length
    return np.mean(
        [abs(times.get(start + length, math.inf) - time) <= within for start, time in times.items()]
    )


@pytest.mark.parametrize("seed", range(3))
def test_each_phase_shuffles_all_that_it_reads_together(tmp_path, seed):
    """There are under 20 lanes, so passes alone would bring every neighbour within 40 samples."""
    path = counting(tmp_path, 0, 200_000)
    for data, numbers in phases(path, [4, 16, 500, 50], [10_000, 3000, 2, 1500], seed=seed):
        if len(numbers) > 2:
            assert neighbours(data, numbers, 40) < 1.5 * 80 / len(numbers)


def test_a_phase_that_is_moved_at_a_resume_repeats_nothing(tmp_path):
    path = counting(tmp_path, 0, 8001)
    for moved in (250, 900):
        first = opened(path, valid=0).planned_for(Outlook(12, 600))
        second = resumed(opened(path, valid=0).planned_for(Outlook(12, moved)), first, 200)
        last = resumed(opened(path, valid=0, seq_len=12), second, moved)
        parts = (first, range(200)), (second, range(200, moved)), (last, range(moved, 2000))
        read = until_a_repeat(row for data, numbers in parts for row in targets(data, numbers).tolist())
        assert 8000 - read <= bound(8000, [4, 12]) + 4 * max(0, 600 - moved)
        assert f"leaves {(8000 - read) / 8001:.1%} of" in last.notices[-1]


def test_after_the_last_change_lanes_are_cut_like_a_plain_shuffle(tmp_path):
    path = counting(tmp_path, 0, 8001)
    found = list(phases(path, [4, 12], [500, 100]))
    shorter, longer = (resumed(opened(path, valid=0, seq_len=n), found[1][0], 600) for n in (6, 24))
    assert longer.repeats and not shorter.repeats
    rows = [row for data, n in (*found, (shorter, range(600, 2000))) for row in targets(data, n).tolist()]
    assert 8000 - until_a_repeat(rows) <= bound(8000, [4, 12])


def test_a_new_seed_changes_the_order_and_skips_nothing(tmp_path):
    path = counting(tmp_path, 0, 4005)
    data, read = None, []
    for seed, (start, stop) in enumerate(pairwise([0, 7, 9, 500, 995, 1001])):
        fresh = opened(path, valid=0, seed=seed).planned_for(Outlook(12, 800))
        earlier, data = data, resumed(fresh, data, start)
        read += targets(data, range(start, stop)).ravel().tolist()
        if stop - start > 100:
            assert (targets(data, range(start, stop)) != targets(earlier, range(start, stop))).mean() > 0.5
    assert sorted(read) == list(range(1, 4005))


def test_a_folder_that_loses_a_file_keeps_its_place_in_the_others(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.txt", name * 3000)
    first = opened(tmp_path, valid=0).planned_for(Outlook(10, 700))
    (tmp_path / "b.txt").unlink()
    second = resumed(opened(tmp_path, valid=0, seq_len=10), first, 700)
    before = [first.train.order.locate(number)[1] for number in range(700)]
    kept = [slot - 3001 * (slot > 3001) for slot in before if slot <= 2997 or slot >= 6002]
    after = [second.train.order.locate(number)[1] for number in range(700, 1400)]
    rows = [range(slot, slot + 4) for slot in kept] + [range(slot, slot + 10) for slot in after]
    assert 6002 - until_a_repeat(rows) <= bound(9003, [4, 10], shards=3)


def test_a_phase_that_is_added_at_a_resume_gets_lanes_from_the_next_epoch_on(tmp_path):
    path = counting(tmp_path, 0, 4001)
    added = resumed(opened(path, valid=0).planned_for(Outlook(12, 1300)), opened(path, valid=0), 300)
    assert resumed(opened(path, valid=0, seq_len=12), added, 600).repeats
    longer = resumed(opened(path, valid=0, seq_len=12), added, 1300)
    rows = targets(added, range(1000, 1300)).tolist() + targets(longer, range(1300, 1700)).tolist()
    assert not longer.repeats
    assert 4000 - until_a_repeat(rows) <= bound(4000, [4, 12])


@pytest.mark.parametrize("lengths", [(4096, 32768, 131072), (256, 384, 1000, 4096)])
def test_trillions_of_tokens_are_well_shuffled_and_little_is_skipped(lengths):
    tokens = 15 * 10**12
    shard = ShardPosition(Content("x", tokens, slots=tokens), tokens, tokens)
    position = tokens // 2 // lengths[0]
    outlook = Outlook(max(lengths), position)
    order = TrainOrder(DataSchedule(0, 0, lengths[0], 1, pool_shares([None], [1]), (shard,), outlook=outlook))
    slots = np.array([order.locate(number)[1] for number in range(position - 2000, position)])
    assert np.diff(np.sort(slots)).min() > 4 * lengths[0]
    assert abs(np.corrcoef(slots[:-1], slots[1:])[0, 1]) < 0.1
    assert np.histogram(slots, bins=10, range=(0, tokens))[0].min() > 150

    [deck], read = order.positions(position)[0].decks, position * lengths[0]
    for length in lengths[1:]:
        deck, read = deck.reshuffled(0, length).laid_out(10**7).after(10**7), read + 10**7 * length
    assert 0 <= tokens - read - deck.unread * lengths[-1] <= bound(tokens, lengths) < 0.045 * tokens


@pytest.mark.parametrize("seed", range(10))
def test_a_deck_of_any_size_deals_each_slot_of_its_window_at_most_once(seed):
    pick = random.Random(seed)
    for key in range(30):
        rows, length = pick.randint(1, 60), pick.randint(1, 9)
        deck, seen = LaneDeck.new(5, rows, length, key, length * pick.randint(1, 12)), set()
        for _ in range(5):
            unread, deck = deck.unread, deck.laid_out(pick.randint(0, deck.unread))
            assert deck.unread == unread
            count = pick.choice([deck.unread, *(pick.randint(0, deck.unread // 2) for _ in range(5))])
            slots = [deck.slot(number) + step for number in range(count) for step in range(deck.length)]
            assert len(set(slots) - seen) == len(slots)
            assert set(slots) <= set(range(*deck.window))
            seen.update(slots)
            deck = deck.after(count).reshuffled(key + 1, pick.choice([deck.length, pick.randint(1, 9)]))
            deck = deck.within(deck.window[0] + pick.choice([0, 0, 3]), deck.window[1]) or deck


def test_a_stored_order_goes_on_as_it_began():
    """The slots are those that the code which stored it gave: three of its band, and four beyond."""
    band = {
        "start": 0,
        "rows": 20,
        "row_length": 4,
        "window": [0, 80],
        "rounds": [[2640770530604719790, 17, 1]],
    }
    deck = {"start": 0, "rows": 100, "row_length": 4, "window": [0, 400], "band": band}
    deck |= {"lanes": 6, "key": 8282182442952831629, "front": 0, "stride": 4}
    shard = {"content": {"fingerprint": "x", "tokens": 401, "slots": 401}, "cut": 401, "cut_token": 401}
    stored = {"start": 0, "seed": 0, "length": 4, "overlap": 1, "pools": [[1, "1"]], "shards": [shard]}
    stored["outlook"] = {"longest": 12, "trained": 20}
    for each in (stored, stored | {"start": 17, "shards": [shard | {"decks": [deck]}]}):
        order = TrainOrder(DataSchedule.from_json(each))
        assert [order.locate(number)[1] for number in range(17, 24)] == [276, 56, 396, 148, 384, 284, 80]
