import random
from itertools import accumulate, combinations, pairwise

from megadeep.model.cuts import balanced_cuts, plan_stages
from megadeep.model.spec import VocabularySpec
from tests.model.models import spec_of


def dearest(costs, cuts):
    return max(sum(costs[start:stop]) for start, stop in pairwise(cuts))


def test_no_other_cuts_make_the_slowest_stage_faster():
    generator = random.Random(0)
    for _ in range(500):
        costs = [generator.choice([1, 10, 10, 13, 60]) for _ in range(generator.randint(1, 10))]
        parts = generator.randint(1, len(costs))
        cuts = balanced_cuts([0, *accumulate(costs)].__getitem__, len(costs), parts)
        assert (cuts[0], cuts[-1], len(set(cuts))) == (0, len(costs), parts + 1)
        assert cuts == sorted(cuts)
        others = combinations(range(1, len(costs)), parts - 1)
        assert dearest(costs, cuts) == min(dearest(costs, [0, *inner, len(costs)]) for inner in others)


def layer_counts(spec, stages):
    return [sum(map(len, plan.layers.values())) for plan in plan_stages(spec, stages)]


def test_a_large_head_takes_the_place_of_layers():
    assert layer_counts(spec_of(layers=24, hidden=512), 4) == [6, 6, 6, 6]
    assert layer_counts(spec_of(layers=24, hidden=512, vocabulary=VocabularySpec(50_000)), 4) == [8, 8, 7, 1]


def test_spare_layers_are_spread_evenly():
    counts = layer_counts(spec_of(layers=10_001), 16)
    assert sum(counts) == 10_001
    assert max(counts) - min(counts) == 1
