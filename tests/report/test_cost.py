"""Tokens, FLOPs and seconds, against what the trainer counted at each step."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import megadeep
from tests.commands import call
from tests.report.made_up import write_lines
from tests.runs import column, events, layout, lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = {
    "model.layers": 1,
    "model.hidden": 16,
    "train.micro_batch": 6,
    "train.steps": 8,
    "checkpoint.every": 2,
}


class StepFlops(megadeep.Callback):
    """Logs the FLOPs that the engine has counted, which the report takes for one more metric."""

    def on_step(self, trainer, metrics):
        metrics["counted"] = trainer.result.flops


class Undo(megadeep.Callback):
    """Goes back once, from step 5 to step 2."""

    is_done = False

    def on_step(self, trainer, metrics):
        if trainer.step == 5 and not self.is_done:
            self.is_done = True
            trainer.roll_back(2, range(0))


COUNTED = {"train.callbacks": ["tests.report.test_cost:StepFlops"]}


def summary(capsys, folder):
    status, out, err = call(capsys, "report", folder, "--json")
    assert status == 0, err
    return json.loads(out)[0]


def assert_cost(found, logged):
    assert (found["tokens"], found["notes"]) == (logged[-1]["tokens_read"], [])
    assert found["flops"] == pytest.approx(sum(line["counted"] for line in logged), rel=1e-6)
    assert found["training_seconds"] == pytest.approx(sum(line["step_seconds"] for line in logged))


def forget_the_rate(folder):
    """Makes the logs those of a release that did not log `flops_per_token`."""
    logged = lines(folder / "events.jsonl")
    write_lines(
        folder / "events.jsonl",
        [{k: v for k, v in each.items() if k != "flops_per_token"} for each in logged],
    )


@pytest.mark.slow
def test_across_phases_a_rollback_into_the_first_and_a_resume_on_another_layout(capsys, tmp_path):
    later = {"data.seq_len": 8, "train.global_batch": 24, "train.freeze": ["*.ffn.*"]}
    settings = TINY | COUNTED | {"model.positions": "rope", "phases": [{"after_step": 4, "set": later}]}
    train(tmp_path, settings, {"train.stop_after": 6}, callbacks=[Undo()])
    train(tmp_path, settings, layout(data=2))
    assert [event["to_step"] for event in events(tmp_path, "rollback")] == [2]
    assert len(set(column(tmp_path, "counted"))) == 2
    assert_cost(summary(capsys, tmp_path), lines(tmp_path / "metrics.jsonl"))
    forget_the_rate(tmp_path)
    assert_cost(summary(capsys, tmp_path), lines(tmp_path / "metrics.jsonl"))


@pytest.mark.slow
def test_a_grown_run_and_its_branch_count_the_runs_that_they_came_from(capsys, tmp_path):
    first, grown, branch = (tmp_path / "runs" / name for name in ("first", "grown", "branch"))
    train(first, TINY, COUNTED, {"train.stop_after": 4})
    assert (
        call(
            capsys,
            "grow",
            first / "checkpoints/step-00000002",
            grown,
            "--layers=3",
            "--streams=2",
            "--trust-code",
        )[0]
        == 0
    )
    logged = lines(first / "metrics.jsonl")[:2]
    assert_cost(summary(capsys, grown), logged)
    deeper = TINY | COUNTED | {"model.layers": 3, "model.streams": 2}
    train(grown, deeper, {"train.init_from": grown / "checkpoints/step-00000002"})
    assert_cost(whole := summary(capsys, grown), logged := logged + lines(grown / "metrics.jsonl"))
    train(branch, deeper, {"train.branch_from": grown / "checkpoints/step-00000006"})

    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    assert_cost(summary(capsys, moved / "branch"), logged[:6] + lines(moved / "branch/metrics.jsonl"))
    shutil.rmtree(moved / "first")
    alone = summary(capsys, moved / "grown")
    assert (alone["tokens"], alone["flops"]) == (whole["tokens"], whole["flops"])
    assert alone["training_seconds"] == pytest.approx(sum(line["step_seconds"] for line in logged[2:]))
    assert "steps 1 to 2 were not found" in alone["notes"][0]


def test_stored_runs_of_every_release(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.model.own_classes", None)  # v2/own names it, and an import fails.
    status, out, _ = call(capsys, "report", *(FIXTURES / name for name in ("v1", "v2", "v3")), "--json")
    found = {run["name"]: run for run in json.loads(out)}
    tokens = {"v1/deep": 96, "v1/run": 48, "v2/grown": 80, "v2/mirror": 80, "v2/muon": 288, "v2/own": 288}
    tokens |= {"v2/phased": 80, "v2/run": 128, "v3/mirror": 128, "v3/phased": 128, "v3/streams": 288}
    tokens |= {"v3/experts": 288}
    assert (status, {name: run["tokens"] for name, run in found.items()}) == (0, tokens)
    assert all(run["flops"] > 0 and not run["notes"] for run in found.values())
    assert found["v2/grown"]["flops"] == found["v2/phased"]["flops"]

    # By hand: two FLOPs for each weight of a matrix, half of the scores, and three times for training.
    settings = found["v1/run"]["settings"]
    hidden, length = settings["model.hidden"], settings["data.seq_len"]
    inner = settings["model.ffn_hidden"] or 4 * hidden
    layer = 2 * (4 * hidden**2 + 2 * hidden * inner) + 2 * length * hidden
    assert found["v1/run"]["flops"] == 48 * 3 * (settings["model.layers"] * layer + 2 * 259 * hidden)


def test_an_old_run_without_a_checkpoint_says_that_its_flops_are_estimated(capsys, tmp_path):
    folder = shutil.copytree(FIXTURES / "v1/run", tmp_path / "run", ignore=lambda *_: ["checkpoints"])
    found = summary(capsys, folder)
    assert (found["flops"], "6 × parameters × tokens" in found["notes"][0]) == (6 * 1556 * 48, True)
