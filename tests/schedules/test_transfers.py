"""The order of transfers, against NCCL at its strictest."""

from itertools import accumulate

import pytest

from megadeep.schedules.orders import Pass
from megadeep.schedules.schedule import Schedule
from megadeep.schedules.transfers import Transfer, evaluation_program, training_program
from tests.schedules.cases import random_cases


class HangError(Exception):
    pass


def run_blocking(schedule, programs):
    """A send or a receive holds up its rank until the peer's next call is the opposite one.

    Whatever ends so also ends where calls return early. Only the ranks are matched, as by NCCL: each result
    carries its true origin, which the pass that reads it checks.
    """
    left = [program[::-1] for program in programs]
    results, inputs = [{} for _ in programs], [{} for _ in programs]

    def advance(rank):
        call = left[rank][-1]
        if isinstance(call, Pass):
            stage, onward = schedule.stages_of(rank)[call.chunk], 1 if call.kind == "forward" else -1
            if call.kind != "weights" and 0 <= stage - onward < schedule.stages:
                assert inputs[rank].pop(call) == (call.kind, stage - onward, call.micro_batch)
            if call.kind != "weights" and 0 <= stage + onward < schedule.stages:
                results[rank][call] = call.kind, stage, call.micro_batch
            return left[rank].pop()
        (other,) = left[call.receiver][-1:] or [None]
        if call.sender != rank or not isinstance(other, Transfer) or other.sender != rank:
            return None
        inputs[call.receiver][other.target] = results[rank].pop(call.source)
        return [left[each].pop() for each in {rank, call.receiver}]

    while any(left):
        if not [rank for rank in range(schedule.ranks) if left[rank] and advance(rank)]:
            raise HangError
    assert not any(results) and not any(inputs)


def receives(call, rank):
    return isinstance(call, Transfer) and call.receiver == rank


@pytest.mark.parametrize("program", [training_program, evaluation_program])
def test_no_schedule_hangs_or_mixes_up_results_even_if_every_transfer_blocks(program):
    for schedule, count in random_cases(seed=2):
        if program is evaluation_program:
            count += 1 - schedule.least_micro_batches
        run_blocking(schedule, [program(schedule, rank, count) for rank in range(schedule.ranks)])


def test_the_model_sees_the_hang_of_receiving_each_input_just_before_its_pass():
    schedule, programs = Schedule("1f1b", 2), []
    for rank in range(2):
        ours = training_program(schedule, rank, 4)
        by_target = {call.target: call for call in ours if receives(call, rank)}
        calls = (each for call in ours if not receives(call, rank) for each in (by_target.get(call), call))
        programs.append(list(filter(None, calls)))
    with pytest.raises(HangError):
        run_blocking(schedule, programs)


def waiting_inputs(program, rank):
    """The most receive buffers that are filled, or being filled, and not yet read."""
    targets = {call.target for call in program if receives(call, rank)}
    return max(accumulate(receives(call, rank) - (call in targets) for call in program))


@pytest.mark.parametrize("program", [training_program, evaluation_program])
@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zero-bubble", "dualpipev"])
def test_receive_buffers_do_not_grow_with_the_micro_batches(name, program):
    schedule = Schedule.of(name, ranks=4, chunks=3)
    for rank in range(4):
        few, many = (waiting_inputs(program(schedule, rank, count), rank) for count in (16, 96))
        assert few == many <= 6


@pytest.mark.parametrize(("name", "least"), [("1f1b", 0.4), ("interleaved", 0.8), ("zero-bubble", 0.8)])
def test_the_share_of_receives_that_have_a_pass_to_hide_behind(name, least):
    schedule, hidden = Schedule.of(name, ranks=4, chunks=2), []
    for rank in range(4):
        program = training_program(schedule, rank, 32)
        for place, call in enumerate(program):
            if receives(call, rank):
                hidden.append(next(each for each in program[place:] if isinstance(each, Pass)) != call.target)
    assert sum(hidden) >= least * len(hidden)
