"""With `--devices`, the one line of overrides is a plan for all phases of a run."""

import json

import pytest

from tests.commands import call
from tests.plan.test_plan import plan

TINY = ["tiny", "model.layers=2", "model.hidden=32"]
TINY += ["train.steps=9", "train.global_batch=8", "train.micro_batch=1"]
SHORT = ["deep-7b", "model.layers=8", "train.global_batch=4", "parallel.chunks=1"]


def phases(*changes, first=2):
    return "phases=" + json.dumps([{"after_step": first + n, "set": keys} for n, keys in enumerate(changes)])


CONTEXT = {"data.seq_len": 256, "parallel.context": 2}
LONGER = phases({"data.seq_len": 65536}, {"optimizer.lr": 1e-4})


@pytest.mark.parametrize(
    ("words", "devices", "memory"),
    [
        ([*TINY, phases(CONTEXT | {"parallel.data": None})], 2, "80GB"),
        ([*TINY, phases(CONTEXT, {"parallel.context": 1}, {"train.global_batch": 2})], 4, "80GB"),
        ([*TINY, phases(CONTEXT, {"parallel.pipeline": 2}, first=0)], 4, "80GB"),
        # The best's schedule has no chunks, and the phase's would then be refused.
        ([*TINY, "parallel.schedule=interleaved", phases({"parallel.chunks": 1})], 1, "80GB"),
        ([*SHORT, LONGER], 4, "19GB"),
        pytest.param(["deep-7b-128k"], 16, "80GB", marks=pytest.mark.slow),
        pytest.param(["deep-7b-128k"], 512, "80GB", marks=pytest.mark.slow),
    ],
)
def test_the_printed_overrides_give_the_plan_of_the_table(capsys, words, devices, memory):
    options = f"--devices={devices}", f"--device-memory={memory}"
    status, out, err = call(capsys, "plan", *words, *options)
    assert (status, err) == (0, "")
    overrides = out.partition("Overrides for the best:\n")[2].splitlines()[0].split()
    found, pasted = plan(capsys, *words, *options), plan(capsys, *words, *overrides, options[1])
    assert found["layouts"][0]["overrides"] == overrides
    for listed, got in zip(found["phases"], pasted["phases"], strict=True):
        assert got["fits"] and got | {"overrides": listed["overrides"]} == listed


def test_a_phase_keeps_a_layout_that_suits_it(capsys):
    first, longer, last = plan(capsys, *SHORT, LONGER, "--devices=4", "--device-memory=19GB")["phases"]
    assert first["layout"] != longer["layout"] == last["layout"]
    assert (bool(longer["overrides"]), last["overrides"]) == (True, [])


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ([*SHORT, phases({"data.seq_len": 1 << 20}), "--devices=4"], "the leanest needs an estimated"),
        ([*TINY, "train.global_batch=7", phases({"train.global_batch": 8}), "--devices=7"], "no split"),
    ],
)
def test_a_phase_that_no_layout_fits_is_named(capsys, words, why):
    status, out, err = call(capsys, "plan", *words, "--device-memory=19GB")
    assert (status, "in phase 2, no layout fits" in err, why in err) == (1, True, True), err
    assert "does not fit" in out and "Overrides for the best" not in out
