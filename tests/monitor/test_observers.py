import math
import random

import numpy as np
import pytest

from megadeep.monitor.plateau import PlateauWatch, unigram_entropy
from megadeep.monitor.spikes import Spike, SpikeWatch
from megadeep.train.batches import first_sample, merged, skipped_after_rollback


def healthy(steps, seed=0, noise=0.1):
    pick = random.Random(seed)
    return [(2 + 4 * 0.98**step + pick.gauss(0, noise), pick.lognormvariate(0, 0.4)) for step in range(steps)]


def spikes_in(series, fixed=None, watch=None, after=None):
    """Each verdict's step, with its spike's step and signal. `fixed` gives a step's loss on fixed data."""
    watch, found = watch or SpikeWatch(), []
    fixed = fixed or (lambda step: 2 + 4 * 0.98**step)
    watch.begin(0, fixed(0))
    for step, values in enumerate(series, 1):
        next_loss = (lambda values=values: after or values[0]) if step == len(series) else None
        if spike := watch.judge(step, *values, 10 * step, lambda step=step: fixed(step), next_loss):
            found.append((step, *spike[:2]))
    return found


def harmed(steps, during, by=1.0):
    """Both losses are high in the steps `during`."""
    series = [
        (loss + by * (step in during), norm)
        for step, (loss, norm) in enumerate(healthy(steps, noise=0.02), 1)
    ]
    return series, lambda step: 2 + 4 * 0.98**step + by * (step in during)


@pytest.mark.parametrize("noise", [0, 0.001, 0.05])
def test_noise_raises_no_suspicion(noise):
    measured = []
    assert not spikes_in(healthy(5000, noise=noise), lambda step: measured.append(step) or 2.0)
    assert measured == list(range(0, 5001, 25))


def test_a_batch_that_stands_out_in_either_signal_is_looked_into_and_is_no_spike():
    series, measured = healthy(400), []
    series[300], series[310], series[320], series[330] = (900, 1), (3.5, 1), (2, 500), (0.1, 0)
    series[340] = series[350] = series[351] = (2, 30)  # A lesser jump of the gradient must last.
    assert not spikes_in(series, lambda step: measured.append(step) or 2.0)
    assert [step for step in measured if step % 25] == [306, 316, 326, 357]


def test_harm_that_lasts_is_one_spike_and_harm_that_heals_is_none():
    assert spikes_in(*harmed(400, range(301, 999))) == [(311, 301, "loss")]
    assert not spikes_in(*harmed(400, range(301, 308)))
    assert spikes_in(*harmed(305, range(301, 999))) == [(305, 301, "loss")]


def test_harm_shows_on_the_fixed_batch_where_no_step_stands_out():
    assert spikes_in(*harmed(100, range(10, 999), by=9))[0] == (35, 25, "fixed_loss")


def test_the_last_step_is_judged_even_if_the_run_is_too_short_for_a_suspicion():
    assert spikes_in(*harmed(18, range(5, 99), by=9)) == [(18, 18, "fixed_loss")]


def test_so_is_the_last_update_which_no_training_loss_shows():
    _, fixed = harmed(310, [310], by=9)
    assert spikes_in(healthy(310, noise=0.02), fixed, after=11) == [(310, 310, "fixed_loss")]
    assert not spikes_in(healthy(310, noise=0.02), fixed)


def test_a_rise_that_is_too_slow_for_a_spike_is_a_divergence_at_the_end():
    watch, rising = SpikeWatch(), [(2 + step / 1000, 1) for step in range(2000)]
    assert not spikes_in(rising, lambda step: 2 + step / 1000, watch)
    assert watch.has_diverged(4.0, lambda: 4.0)
    assert not watch.has_diverged(2.9, lambda: 2.9) and not watch.has_diverged(4.0, lambda: 2.0)


def test_forgetting_the_fixed_batch_is_no_harm():
    assert not spikes_in(healthy(1000, noise=0.02), lambda step: 6 + step / 50)


def test_only_a_row_of_steps_that_are_not_finite_is_a_spike():
    bad, good = (math.nan, math.inf), (2, 1)
    assert spikes_in([bad, bad, good, bad, bad, bad]) == [(6, 6, "non-finite")]


def test_attempts_widen_until_the_run_has_got_past_the_spike():
    watch = SpikeWatch()
    assert watch.next_attempt(Spike(90, "loss", position=1000), 100, 10) == range(980, 1000)
    spikes_in(healthy(100), watch=watch)
    assert watch.next_attempt(Spike(91, "loss", position=1030), 101, 10) == range(950, 1060)
    assert watch.attempts == 2
    spikes_in(healthy(125), watch=watch)
    assert watch.attempts == 0


def test_what_was_trained_before_a_rollbacks_checkpoint_is_not_called_skipped():
    skipped = skipped_after_rollback([(10, 20), (90, 110)], [(0, 200), (300, 310)], position=80)
    assert skipped == [(10, 20), (80, 200), (300, 310)]


def test_batches_ahead_are_found_as_if_by_stepping_and_avoid_what_is_skipped():
    pick = random.Random(0)
    for _ in range(300):
        batch, start = pick.randint(1, 7), pick.randrange(50)
        ranges = [
            (first := pick.randrange(200), first + pick.randrange(40)) for _ in range(pick.randint(0, 4))
        ]
        skipped, position = {n for bounds in ranges for n in range(*bounds)}, start
        for later in range(40):
            while skipped & set(range(position, position + batch)):
                position += 1
            assert first_sample(merged(ranges), start, batch, later) == position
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
    watch = PlateauWatch()
    assert sum(watch.observe(loss(step), lambda: 3.31) == 3.31 for step in range(400)) == warnings
