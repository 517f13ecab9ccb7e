"""`report --json`, the runs' states, groups of seeds, and shapes of equal size."""

import json
import os
import sys

import pytest

from megadeep.report.failures import cause_in_message, cause_in_output
from megadeep.report.groups import behind_the_best, grouped
from megadeep.report.shapes import equal_sizes
from megadeep.report.summary import read_runs
from tests.commands import call
from tests.report.made_up import ENTROPY, stuck, write_run


def summary(capsys, *folders):
    status, out, err = call(capsys, "report", *folders, "--json")
    assert status == 0, err
    return {run["name"]: run for run in json.loads(out, parse_constant=pytest.fail)}


def members(folder):
    return sorted([run.name for run in group.runs] for group in grouped(read_runs([folder])))


def test_json_needs_no_plotly_and_writes_a_page_only_on_request(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_run(tmp_path / "run", {"run.seed": 3}, own=lambda step: {"benchmark/x": step / 100})
    with monkeypatch.context() as without:
        without.delitem(sys.modules, "megadeep.report.page", raising=False)
        without.setitem(sys.modules, "plotly.offline", None)
        found = summary(capsys, "run")["run"]
        assert "report needs plotly" in call(capsys, "report", "run")[2]
    assert os.listdir() == ["run"]
    assert found | {"settings": found["settings"]["model.layers"]} == {
        "name": "run",
        "folder": str(folder),
        "state": "finished",
        "reason": None,
        "group": "run",
        "seed": 3,
        "step": 20,
        "parameters": 1000,
        "active_parameters": 1000,
        "largest_expert_load": None,
        "smallest_expert_load": None,
        "dead_experts": None,
        "tokens": 2000,
        "flops": 8e6,
        "training_seconds": pytest.approx(8),
        "loss": 2,
        "mean_loss": 2.025,
        "valid_loss": 2,
        "valid_step": 20,
        "metrics": {"benchmark/x": 0.2},
        "notes": [],
        "settings": 4,
    }
    assert summary(capsys, "run", "--out", "page.html") == {"run": found}
    assert sorted(os.listdir()) == ["page.html", "run"]


def fail(folder, text, when=None):
    (folder / "logs").mkdir()
    (folder / "logs/failure-1.log").write_text(f"exit status 1\n{text}\n")
    os.utime(folder / "logs/failure-1.log", when and (when, when))


def test_a_sweeps_folder_stands_for_its_runs_in_every_state(capsys, tmp_path):
    write_run(tmp_path / "finished")
    write_run(tmp_path / "recovered", events=stuck())
    write_run(tmp_path / "collapsed", events=stuck(), loss=ENTROPY)
    write_run(tmp_path / "stopped", ending="stop")
    write_run(tmp_path / "spiked", ending=None, events=[{"event": "stop", "step": 20, "reason": "spike"}])
    write_run(tmp_path / "nan", ending=None, own=lambda step: {"loss": None} if step > 9 else {})
    fail(
        write_run(tmp_path / "crashed", ending=None),
        "rank 0 on a failed:\nTraceback (most recent call last):\n  File a.py\nKeyError: 3",
    )
    fail(write_run(tmp_path / "resumed", ending=None), "long before its last start", when=1)
    planned = summary(capsys, tmp_path / "finished")["finished"]["settings"]
    for seed, (name, log) in enumerate({"refused": "megadeep: error: no data", "queued": ""}.items(), 1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sweep.json").write_text(json.dumps(planned | {"run.seed": seed}))
        (tmp_path / name / "train.log").write_text(f"megadeep: error: old\n$ megadeep train x\n{log}")
    for name in ("empty", "notes"):
        (tmp_path / name).mkdir()
    for name in ("slurm-1.out", "notes/plan.txt"):
        (tmp_path / name).touch()

    found = summary(capsys, tmp_path, "--out", tmp_path / "page.html")
    assert {name: run["state"] for name, run in found.items()} == {
        "finished": "finished",
        "recovered": "finished",
        "collapsed": "collapsed",
        "stopped": "stopped",
        "spiked": "diverged",
        "nan": "diverged",
        "crashed": "failed",
        "resumed": "unfinished",
        "refused": "failed",
        "queued": "not started",
        "empty": "not started",
    }
    assert [found[name]["reason"] for name in ("crashed", "refused")] == [
        "KeyError: 3 (logs/failure-1.log)",
        "no data (train.log)",
    ]
    assert (found["nan"]["loss"], found["queued"]["tokens"], found["queued"]["seed"]) == (None, 0, 2)
    assert (
        len({run["group"] for run in summary(capsys, tmp_path / "finished", tmp_path / "refused").values()})
        == 1
    )
    assert call(capsys, "report", tmp_path / "queued", "--out", tmp_path / "page.html")[0] == 0
    for wrong in ("notes", "absent", "slurm-1.out"):
        status, out, err = call(capsys, "report", tmp_path / wrong, "--json")
        assert (status, out, f"{tmp_path / wrong} is neither" in err) == (2, "", True)


def test_seeds_are_joined_only_if_nothing_else_changes_the_maths(tmp_path):
    change = {"event": "resume", "step": 5, "changes": {"optimizer.lr": {"from": 1, "to": 0.01}}}
    write_run(tmp_path / "a0")
    write_run(
        tmp_path / "a1", {"run.seed": 1, "parallel.tensor": 2, "train.micro_batch": 5, "checkpoint.keep": 9}
    )
    older = write_run(tmp_path / "a2", {"run.seed": 2}) / "events.jsonl"
    older.write_text(older.read_text().replace('"z_loss": 0.0, ', ""))
    write_run(tmp_path / "newer", {"run.seed": 3, "model.a_later_key": 4})
    write_run(tmp_path / "changed", {"run.seed": 4}, events=[change])
    assert members(tmp_path) == [["a0", "a1", "a2"], ["changed"], ["newer"]]


def test_runs_with_the_same_seed_are_no_samples_of_a_mean(tmp_path):
    for tensor in (1, 2):
        for seed in (0, 1):
            write_run(tmp_path / f"{tensor}-{seed}", {"parallel.tensor": tensor, "run.seed": seed})
    assert members(tmp_path) == [["1-0", "1-1"], ["2-0", "2-1"]]


def test_groups_are_ranked_by_their_finished_seeds_on_the_same_data(tmp_path):
    for seed, loss in enumerate([2.0, 2.1, 2.5]):
        write_run(tmp_path / f"a{seed}", {"run.seed": seed}, loss=loss)
        write_run(tmp_path / f"b{seed}", {"run.seed": seed, "optimizer.lr": 0.02}, loss=loss + 0.25)
    write_run(tmp_path / "live", {"run.seed": 3}, loss=9, ending=None)
    write_run(tmp_path / "lucky", {"optimizer.lr": 0.5}, loss=1)
    write_run(tmp_path / "unlucky", {"optimizer.lr": 0.5, "run.seed": 1}, loss=ENTROPY, events=stuck())
    write_run(tmp_path / "other", {"data.train": "/other.txt"}, loss=7)
    groups = grouped(read_runs([tmp_path]))
    assert [group.name.split()[0] for group in groups] == ["lr=0.01", "lr=0.02", "lr=0.5", "lr=0.01"]
    assert groups[0].loss == pytest.approx((2.2, 2.0, 2.5))
    assert [behind_the_best(groups)[group] for group in groups] == pytest.approx([0, 0.25, -1.2, 0])


def test_a_run_is_ranked_on_the_data_of_its_last_phase(tmp_path):
    def phase(step, to):
        return {"event": "phase", "step": step, "changes": {"data.train": {"from": "/a.txt", "to": to}}}

    write_run(tmp_path / "plain", {"data.train": "/a.txt"}, loss=2)
    write_run(
        tmp_path / "tuned", {"data.train": "/a.txt", "model.layers": 9}, loss=1, events=[phase(2, "/b.txt")]
    )
    write_run(tmp_path / "direct", {"data.train": "/b.txt"}, loss=1.5)
    behind = {
        group.runs[0].name: gap for group, gap in behind_the_best(grouped(read_runs([tmp_path]))).items()
    }
    assert behind == pytest.approx({"plain": 0, "tuned": 0, "direct": 0.5})


def test_a_failures_cause_is_its_last_exception_and_not_a_note_after_it():
    trace = 'Traceback (most recent call last):\n  File "a.py", line 5\n    raise x\n    ^^^^^^^\n{}\n'
    chained = trace.format("KeyError: 1") + "\nDuring handling:\n\n" + trace.format("RuntimeError: boom")
    message = f"rank 0 on a failed:\n{chained}The steps so far are saved in x"
    assert cause_in_message(message) == "RuntimeError: boom"
    earlier = "\n$ megadeep train a\nmegadeep: error: old\n\n$ megadeep train a\nstep 1\n"
    assert cause_in_output(f"{earlier}megadeep: error: {message}") == "RuntimeError: boom"
    assert cause_in_output(earlier) is None


def test_runs_that_end_at_stop_after_are_ranked_as_a_shorter_experiment(tmp_path):
    for seed in (0, 1):
        write_run(
            tmp_path / f"short{seed}", {"run.seed": seed, "train.stop_after": 20}, loss=3, ending="stop"
        )
    write_run(tmp_path / "whole", {"run.seed": 2})
    write_run(tmp_path / "interrupted", {"run.seed": 3}, loss=9, ending="stop")
    found = [(group.name, len(group.runs), group.loss.mean) for group in grouped(read_runs([tmp_path]))]
    assert found == [("stop_after=null", 2, 2), ("stop_after=20", 2, 3)]


def test_the_page_ranks_runs_on_other_data_apart(capsys, tmp_path):
    write_run(tmp_path / "runs/a")
    write_run(tmp_path / "runs/b", {"data.train": "/other.txt"}, loss=7)
    assert call(capsys, "report", tmp_path / "runs", "--out", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<td>best</td>"), "validation loss: decoder, bytes, /other.txt</td>" in page) == (
        2,
        True,
    )


def shape(layers, hidden, **more):
    return {"model.layers": layers, "model.hidden": hidden} | {
        k.replace("__", "."): v for k, v in more.items()
    }


def drawn(folder):
    return [
        (
            {
                name: [(p.depth, p.rate, round(p.loss.mean, 6)) for p in line]
                for name, line in size.lines.items()
            },
            size.following,
        )
        for size in equal_sizes(grouped(read_runs([folder])))
    ]


def test_each_shape_is_at_its_best_rate_among_those_of_its_size(tmp_path):
    sizes = [(4, 64, 234), (16, 32, 218), (4, 128, 900), (16, 64, 850), (4, 512, 9000)]
    for layers, hidden, parameters in sizes:
        for rule, worse in (("deepnorm", 0), ("pre-ln", 0.5)):
            for lr in (0.01, 0.02):
                settings = shape(
                    layers, hidden, optimizer__lr=lr, model__residual=rule, optimizer__warmup_steps=hidden
                )
                loss = 2 + worse + layers / 100 + ((lr == 0.01) == (layers == 4))
                write_run(
                    tmp_path / f"{layers}-{hidden}-{rule}-{lr}", settings, loss=loss, parameters=parameters
                )
    lines = {
        "residual=deepnorm": [(4, 0.02, 2.04), (16, 0.01, 2.16)],
        "residual=pre-ln": [(4, 0.02, 2.54), (16, 0.01, 2.66)],
    }
    assert drawn(tmp_path) == [(lines, ["optimizer.warmup_steps"])] * 2


def test_two_lengths_of_one_shape_are_two_lines(tmp_path):
    for layers, hidden in ((4, 64), (16, 32)):
        for steps in (20, 40):
            write_run(tmp_path / f"{layers}-{steps}", shape(layers, hidden), steps=steps, loss=steps)
    assert drawn(tmp_path) == [({f"steps={n}": [(4, 0.01, n), (16, 0.01, n)] for n in (20, 40)}, [])]
