"""The schedules' orders, against their papers' formulas and against DeepSpeed's."""

from itertools import product

import pytest

from megadeep.config.parallel import ParallelConfig
from megadeep.errors import UserError
from megadeep.schedules.schedule import Schedule
from megadeep.schedules.timeline import StageTimes, bubble, step_time
from tests.ranks import on_ranks
from tests.runs import layout, small_config
from tests.schedules.cases import random_cases


def test_a_rank_runs_each_pass_once_and_in_turn():
    for schedule, count in random_cases(seed=0):
        kinds = ["forward", "backward", "weights"][: 2 + schedule.defers_weights]
        held = [schedule.stages_of(rank) for rank in range(schedule.ranks)]
        assert [held[rank][chunk] for rank, chunk in map(schedule.place_of, range(schedule.stages))] == list(
            range(schedule.stages)
        )
        for rank, chunk in product(range(schedule.ranks), range(schedule.chunks)):
            order = [each for each in schedule.order(rank, count) if each.chunk == chunk]
            for kind in kinds:
                assert [each.micro_batch for each in order if each.kind == kind] == list(range(count))
            for number in (0, count - 1):
                assert [each.kind for each in order if each.micro_batch == number] == kinds


def _deepspeeds_orders(world, cases):
    from deepspeed.runtime.pipe import schedule as theirs

    kinds = {theirs.ForwardPass: "forward", theirs.BackwardPass: "backward"}
    classes = {"1f1b": theirs.TrainSchedule, "dualpipev": theirs.DualPipeVSchedule}
    return [
        [
            (kinds[type(each)], getattr(each, "phase", 0))
            for step in classes[schedule.name](count, schedule.ranks, rank)
            for each in step
            if type(each) in kinds
        ]
        for schedule, count, rank in cases
    ]


def test_1f1b_and_dualpipev_have_deepspeeds_orders():
    cases = [
        (schedule, count, rank)
        for schedule, count in random_cases(seed=1)
        if schedule.name in ("1f1b", "dualpipev")
        for rank in range(schedule.ranks)
    ]
    ours = [[each[:2] for each in schedule.order(rank, count)] for schedule, count, rank in cases]
    assert on_ranks(1, _deepspeeds_orders, cases) == [ours]


@pytest.mark.parametrize(("ranks", "chunks", "groups"), [(2, 1, 2), (8, 1, 2), (8, 2, 2), (3, 5, 4)])
def test_interleaving_divides_the_idle_time_by_the_chunks(ranks, chunks, groups):
    schedule, count = Schedule("interleaved", ranks, chunks), groups * ranks
    times = [StageTimes(2, 3, 1)] * schedule.stages
    assert step_time(schedule, count, times) == 6 * (count * chunks + ranks - 1)


@pytest.mark.parametrize("times", [StageTimes(1, 1, 1), StageTimes(1, 1.3, 0.7)], ids=["GEMMs", "attention"])
def test_the_bubble_at_8_ranks_and_16_micro_batches(times):
    def share(name, chunks=2):
        schedule = ParallelConfig(pipeline=8, schedule=name, chunks=chunks).pipeline_schedule
        return bubble(schedule, 16, [times] * schedule.stages)

    assert share("1f1b") == pytest.approx(7 / 23)
    assert share("interleaved", chunks=4) <= 0.1
    assert share("zero-bubble") <= 0.1
    assert share("zero-bubble", chunks=4) <= 0.05


def test_transfers_delay_an_interleaved_step_only_as_it_fills_and_drains():
    def delay(name, count):
        schedule = Schedule.of(name, ranks=4, chunks=2)
        times = [StageTimes(10, 12, 8)] * schedule.stages
        return step_time(schedule, count, times, transfer=1) - step_time(schedule, count, times)

    assert 0 < delay("interleaved", 16) == delay("interleaved", 64)
    assert 0 < delay("zero-bubble", 16) == delay("zero-bubble", 64)
    assert delay("1f1b", 16) < delay("1f1b", 64)


def test_what_a_rank_holds():
    def peaks(name, chunks, saved, deferred=None):
        schedule = Schedule.of(name, 4, chunks)
        return [schedule.peak_held(rank, 16, saved, deferred) for rank in range(4)]

    assert peaks("1f1b", 1, [1], deferred=[9]) == [4, 3, 2, 1]
    assert peaks("dualpipev", 2, [1, 1]) == [9] * 4
    assert peaks("interleaved", 2, [1, 1]) == peaks("zero-bubble", 2, [1, 1]) == [11, 9, 7, 5]
    assert peaks("zero-bubble", 2, [1, 1], deferred=[1, 1]) == [11] * 4
    assert Schedule("dualpipev", 4, 2).in_flight(1, 16) == [7, 2]
    assert Schedule("zero-bubble", 4, 1).in_flight(3, 16) == [4]


def test_chunks_count_as_stages_only_where_they_apply(tmp_path):
    chunks = {"parallel.schedule": "interleaved", "parallel.chunks": 4}
    with pytest.raises(
        UserError, match=r"pipeline=2 × parallel\.chunks=4 is more stages than model\.layers=7"
    ):
        small_config(tmp_path, layout(pipeline=2), chunks)
    assert small_config(tmp_path, chunks).parallel.stages == 1
    assert small_config(tmp_path, layout(pipeline=2)).parallel.stages == 2
