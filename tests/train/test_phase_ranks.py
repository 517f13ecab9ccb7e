"""All phases of a run share its ranks, and without a launcher megadeep finds how many."""

import json

import pytest

from megadeep import load_config
from megadeep.config.ranks import ranks_to_start
from megadeep.runtime.ports import reserved_port
from tests.commands import MEGADEEP, call, logged_steps, run
from tests.plan.test_phases import TINY, phases
from tests.plan.test_plan import plan

CONTEXT, WHOLE = {"parallel.context": 2}, {"parallel.context": 1}


def config_of(*words):
    return load_config(TINY[0], [*TINY[1:], *words])


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ([phases({"train.global_batch": 16})], 1),
        ([phases(CONTEXT)], 2),
        ([phases(CONTEXT, first=0)], 2),
        ([phases({"parallel.tensor": 2}, {"parallel.pipeline": 2})], 4),
        ([phases({"parallel.data": 4})], 4),
        (["train.global_batch=12", phases(CONTEXT, {"parallel.context": 3})], 6),
        (["parallel.context=4", phases(CONTEXT)], 4),
        (["parallel.context=4", phases(CONTEXT, first=0)], 4),
        (["parallel.data=4", phases(CONTEXT | {"parallel.data": None})], 4),
    ],
)
def test_train_and_plan_take_the_fewest_ranks_that_suit_all_phases(capsys, words, ranks):
    assert ranks_to_start(config_of(*words)) == ranks
    for layout in (phase["layout"] for phase in plan(capsys, *TINY, *words)["phases"]):
        assert layout["tensor"] * layout["pipeline"] * layout["context"] * layout["data"] == ranks


@pytest.mark.parametrize("command", [pytest.param("train", marks=pytest.mark.slow), "plan"])
@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["parallel.data=2", phases(CONTEXT)], "needs 4; set `parallel.data: null` in that phase"),
        (["parallel.data=1", phases(CONTEXT)], "leave parallel.data unset in all phases"),
        (["train.global_batch=1", phases(CONTEXT)], "parallel.data=2; change its batch"),
        (["parallel.context=2", phases(WHOLE | {"train.global_batch": 3})], "change that phase's batch"),
    ],
)
def test_ranks_that_cannot_suit_a_phase_are_not_blamed_on_a_launcher(
    capsys, tmp_path, command, words, remedy
):
    words = command, *TINY, f"run.dir={tmp_path}/run", *words
    status, _, err = run(*MEGADEEP, *words) if command == "train" else call(capsys, *words)
    assert (status, err.count("\n"), "launch" in err) == (2, 1, False), err
    assert "all phases run on the same ranks" in err and remedy in err, err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_launchers_ranks_are_checked_against_the_later_phases(tmp_path):
    words = "train", *TINY, f"run.dir={tmp_path}/run", "run.device=cpu", phases(CONTEXT)
    launch = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    with reserved_port() as port:
        status, _, err = run(*MEGADEEP, *words, env=launch | {"MASTER_PORT": str(port)})
    assert (status, (tmp_path / "run").exists()) == (2, False), err
    assert "phases.0: all phases run on the same ranks, and the launcher started 1" in err
    assert "launch a multiple of 2" in err


@pytest.mark.slow
def test_a_run_starts_the_ranks_of_the_phases_that_are_still_to_come(tmp_path):
    words = *TINY, f"run.dir={tmp_path}", "run.device=cpu", "data.valid_samples=2", phases(CONTEXT, WHOLE)
    for more, step, data_ranks in ((["train.stop_after=4"], 4, 2), ([], 9, 1)):
        status, _, err = run(*MEGADEEP, "train", *words, *more)
        assert (status, logged_steps(tmp_path)) == (0, step), err
        (manifest,) = tmp_path.glob(f"checkpoints/step-*0{step}/manifest.json")
        assert json.loads(manifest.read_text())["layout"]["data"] == data_ranks
