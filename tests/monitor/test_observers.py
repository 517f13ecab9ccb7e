import math
import random

import numpy as np
import pytest

from megadeep.monitor.plateau import PlateauWatch, unigram_entropy
from megadeep.monitor.spikes import Spike, SpikeWatch


def healthy(steps, seed=0, noise=0.1):
    pick = random.Random(seed)
    return [(2 + 4 * 0.98**step + pick.gauss(0, noise), pick.lognormvariate(0, 0.4)) for step in range(steps)]


def spikes_in(series):
    watch = SpikeWatch()
    return [spike[:2] for step, values in enumerate(series, 1) if (spike := watch.observe(step, *values))]


@pytest.mark.parametrize("noise", [0, 0.001, 0.05])
def test_noise_is_no_spike(noise):
    assert not spikes_in(healthy(5000, noise=noise))


def test_a_jump_in_either_signal_is_one_and_hides_no_later_jump():
    series = healthy(400)
    series[300], series[305], series[310], series[320] = (900, 1), (3.5, 1), (2, 500), (0.1, 0)
    assert spikes_in(series) == [(301, "loss"), (306, "loss"), (311, "grad_norm")]


def test_a_lesser_jump_of_the_gradient_must_last():
    series = healthy(400)
    series[300] = series[310] = series[311] = (2, 30)
    assert spikes_in(series) == [(312, "grad_norm")]


def test_only_a_row_of_steps_that_are_not_finite_is_a_spike():
    bad, good = (math.nan, math.inf), (2, 1)
    assert spikes_in([bad, bad, good, bad, bad, bad]) == [(6, "non-finite")]


def test_attempts_widen_until_the_run_has_got_past_the_spike():
    watch = SpikeWatch()
    watch.skip_around(Spike(100, "loss"), 1000, 10)
    assert watch.skipped == [(980, 1000)]
    watch.observe(100, 2, 1)
    watch.skip_around(Spike(101, "loss"), 1030, 10)
    assert (watch.skipped, watch.attempts) == ([(950, 1060)], 2)
    watch.observe(106, 2, 1)
    assert watch.attempts == 0


def test_batches_ahead_are_found_as_if_by_stepping_and_avoid_what_is_skipped():
    pick = random.Random(0)
    for _ in range(300):
        watch, batch, start = SpikeWatch(), pick.randint(1, 7), pick.randrange(50)
        for _ in range(pick.randint(0, 4)):
            watch.attempts = pick.randint(0, 1)
            watch.skip_around(Spike(9, "loss"), pick.randint(1, 200), pick.randint(1, 5))
        skipped, position = {n for bounds in watch.skipped for n in range(*bounds)}, start
        for later in range(40):
            while skipped & set(range(position, position + batch)):
                position += 1
            assert watch.first_sample(start, batch, later) == position
            position += batch


def test_unigram_entropy_of_a_large_vocabulary_from_a_small_sample():
    tokens = np.random.default_rng(0).integers(4096, size=20_000)
    assert unigram_entropy(tokens) == pytest.approx(math.log(4096), abs=0.02)


@pytest.mark.parametrize(
    ("loss", "warnings"),
    [(lambda step: 3.33, 1), (lambda step: 2.5, 0), (lambda step: 4 - step / 300, 0)],
    ids=["stuck", "flat below it", "passing through it"],
)
def test_a_plateau_at_the_entropy_is_reported_once(loss, warnings):
    watch = PlateauWatch(lambda: 3.31)
    assert sum(watch.observe(loss(step)) == 3.31 for step in range(400)) == warnings
