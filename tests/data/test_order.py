import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megadeep.data.content import Content
from megadeep.data.sampling.blend import Blend
from megadeep.data.sampling.order import TrainOrder, ValidationOrder
from megadeep.data.sampling.schedule import DataSchedule, ShardPosition, pool_shares
from megadeep.data.sampling.shuffle import shuffled

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
weight_lists = st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=9)


def train_order(sizes, weights, seed):
    shards = tuple(ShardPosition(Content("", size), size, size) for size in sizes)
    return TrainOrder(DataSchedule(0, seed, 1, 0, pool_shares(weights, [1] * len(sizes)), shards))


@seeded
@given(st.integers(1, 600), st.integers(0, 2**63 - 1), st.integers(0, 10**12))
def test_every_epoch_is_a_bijection(size, seed, epoch):
    order = train_order([size], [1], seed)
    assert sorted(order.locate(epoch * size + place)[1] for place in range(size)) == list(range(size))


def test_each_seed_epoch_and_source_has_its_own_order():
    orders = set()
    for seed in (0, 1):
        order = train_order([50, 50], [1, 1], seed)
        stream = [order.locate(number) for number in range(200)]
        for source in (0, 1):
            items = [item for origin, item in stream if origin == source]
            orders |= {tuple(items[:50]), tuple(items[50:])}
    assert len(orders) == 8


def test_the_order_is_pinned_because_runs_resume_on_it():
    order = train_order([1000, 10**9], [0.7, 0.3], seed=1234)
    assert [order.locate(number) for number in (0, 1, 2, 10**15)] == [
        (0, 319),
        (1, 763286341),
        (0, 953),
        (0, 896),
    ]


def test_any_item_is_equally_likely_in_any_place():
    counts = Counter((place, shuffled(place, 5, key)) for key in range(2000) for place in range(5))
    assert len(counts) == 25
    assert all(330 < count < 470 for count in counts.values())


def test_neighbours_scatter_over_a_huge_source():
    size = 10**12
    tenths = Counter(shuffled(place, size, key=7) * 10 // size for place in range(2000))
    assert all(150 < tenths[tenth] < 250 for tenth in range(10))


@seeded
@given(weight_lists, st.integers(0, 10**15), st.integers(1, 300))
def test_a_blend_holds_its_ratios_in_every_window_and_skips_no_sample(weights, first, length):
    blend = Blend(weights)
    window = [blend.locate(number) for number in range(first, first + length)]
    for source, (before, after) in enumerate(
        zip(blend.counts(first), blend.counts(first + length), strict=True)
    ):
        assert [drawn for origin, drawn in window if origin == source] == list(range(before, after))
        exact = length * weights[source] / sum(weights)
        assert abs(after - before - exact) <= math.ceil(math.log2(len(weights))) + 1e-9


def test_only_the_ratio_of_weights_matters():
    streams = [
        [Blend(weights).locate(k) for k in range(100)] for weights in ([0.7, 0.3], [7, 3], [70.0, 30.0])
    ]
    assert streams[0] == streams[1] == streams[2]


@seeded
@given(st.lists(st.integers(0, 60), min_size=1, max_size=9), st.integers(1, 200))
def test_a_capped_evaluation_fills_its_cap_without_repeats_from_as_many_shards_as_it_can(sizes, cap):
    order = ValidationOrder(sizes, [str(size) for size in sizes], cap)
    samples = {order.locate(number) for number in range(len(order))}
    assert len(samples) == len(order) == min(cap, sum(sizes))
    assert all(item < sizes[shard] for shard, item in samples)
    if cap >= np.count_nonzero(sizes):
        assert len({shard for shard, _ in samples}) == np.count_nonzero(sizes)


def test_a_capped_evaluation_is_shared_by_size_and_evenly_spaced():
    order = ValidationOrder([30, 90], ["a", "b"], cap=8)
    expected = [(0, 0), (0, 15), (1, 0), (1, 15), (1, 30), (1, 45), (1, 60), (1, 75)]
    assert [order.locate(number) for number in range(8)] == expected


def test_an_evaluation_spreads_over_more_shards_than_it_has_samples():
    order = ValidationOrder([5] * 3000, [f"{shard:04}" for shard in range(3000)], cap=1000)
    assert [order.locate(number)[0] // 3 for number in range(1000)] == list(range(1000))


def test_an_array_is_shuffled_as_its_elements_are():
    assert shuffled(np.arange(70, dtype=np.uint64), 70, 5).tolist() == [shuffled(n, 70, 5) for n in range(70)]


def test_a_negative_number_is_refused():
    with pytest.raises(IndexError):
        train_order([5], [1], 0).locate(-1)
