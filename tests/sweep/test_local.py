"""Sweeps that train on this machine, through the real command."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from benchmarks.runs import PUBLISHED
from tests.commands import MEGADEEP, call, logged_steps, run, started, wait_until
from tests.gpu.support import standin_only
from tests.runs import column, events, lines, overrides, train

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
BRIEF = {"model.layers": 2, "train.steps": 4, "train.micro_batch": 6}


def sweep(out, settings, *more, without=()):
    words = [word for word in overrides("", BRIEF, settings) if not word.startswith(("run.dir", *without))]
    return ["sweep", PUBLISHED, "--out", out, *words, *more]


def states(output):
    return dict(re.findall(r"^  (\S*seed=\d+) +(\w+)", output, re.MULTILINE))


def test_runs_match_plain_training_on_any_layout_and_only_new_ones_are_trained(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    out, mirror = tmp_path / "a sweep", {"checkpoint.mirror": tmp_path / "mirror"}
    whole, split = (out / f"parallel.pipeline={stages},seed=0" for stages in (1, 2))
    assert call(capsys, *sweep(out, mirror | {"train.stop_after": 2}, "--vary=parallel.pipeline=1"))[0] == 0
    assert logged_steps(whole) == 2

    status, printed, _ = call(capsys, *sweep(out, mirror, "--vary=parallel.pipeline=1,2"))
    assert (status, states(printed)) == (0, {whole.name: "done", split.name: "done"})
    assert printed.endswith(f"megadeep report '{out}'\n")
    reference = train(tmp_path / "plain", BRIEF).column("loss")
    assert column(whole, "loss") == reference
    assert column(split, "loss") == pytest.approx(reference, rel=1e-5)
    assert events(split, "start")[0]["layout"]["pipeline"] == 2
    assert re.search(rf"done +4 +{lines(split / 'metrics.jsonl')[-1]['valid_loss']:.4f}\n\n", printed)
    assert sorted(each.name for each in (tmp_path / "mirror").iterdir()) == [whole.name, split.name]

    def again(settings, where=out):
        return call(capsys, *sweep(where, mirror | settings, "--vary=parallel.pipeline=2,1"))

    logs = [(each / "train.log").read_bytes() for each in (whole, split)]
    shutil.copytree(out, tmp_path / "moved")
    for status, printed, _ in (again({"train.micro_batch": 3}), again({}, tmp_path / "moved")):
        assert status == 0 and printed.startswith("\n  run ") and set(states(printed).values()) == {"done"}
    for change, message in [
        ({"optimizer.lr": 0.5}, "optimizer.lr=0.003, but this command gives 0.5"),
        ({"train.steps": 9}, "train.steps=4, but this command gives 9"),
        ({"train.stop_after": 2}, "has trained 4 steps"),
    ]:
        status, _, err = again(change)
        assert status == 2 and message in err
    (split / "sweep.json").unlink()
    assert "holds a run that no sweep began" in again({})[2]
    assert logs == [(each / "train.log").read_bytes() for each in (whole, split)]


def test_a_failed_run_is_tried_again_and_a_diverged_one_is_not(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    varied = '--vary=optimizer.lr,data.train=0.001:late.txt,1e30:"builtin:python-docs"'
    words = sweep("out", {"train.steps": 8, "monitor.on_spike": "stop"}, varied, without=["optimizer.lr"])
    status, printed, _ = call(capsys, *words)
    assert (status, list(states(printed).values())) == (1, ["failed", "diverged"])
    assert f"failed: data.train: {tmp_path}/late.txt: no such file" in printed

    Path("late.txt").write_text("".join(f"line {number}\n" for number in range(3000)))
    status, printed, _ = call(capsys, *words)
    assert (status, list(states(printed).values())) == (1, ["done", "diverged"])
    mended, diverged = (Path("out", name) for name in states(printed))
    assert len(events(diverged, "start")) == 1
    assert f"{mended.name}: done, with validation loss" in printed


def test_the_same_command_goes_on_after_any_interruption_and_two_copies_train_each_run_once(capsys, tmp_path):
    settings = {"train.steps": 60, "model.layers": 1, "train.callbacks": ["tests.sweep.callbacks:Dawdles"]}
    words = sweep(tmp_path / "out", settings, "--seeds=2")
    first, second = (tmp_path / f"out/seed={seed}" for seed in range(2))
    interruptions = [
        (lambda job: os.killpg(job.pid, signal.SIGINT), 130),
        (lambda job: job.terminate(), 143),
        (lambda job: job.kill(), -9),
    ]
    for count, (interrupt, status) in enumerate(interruptions, 1):
        before = logged_steps(first)
        with started(*MEGADEEP, *words, env={"PAUSE": "0.3"}, cwd=ROOT) as job:
            wait_until(lambda before=before: logged_steps(first) > before, job)
            interrupt(job)
            printed, _ = job.communicate(timeout=100)
            wait_until(lambda count=count: len(events(first, "stop")) == count)
        assert job.returncode == status
        assert status < 0 or states(printed) == {"seed=0": "stopped", "seed=1": "waiting"}
    assert "with model.dropout=0.1" in call(capsys, *words, "model.dropout=0.2")[2]

    with started(*MEGADEEP, *words, cwd=ROOT) as one, started(*MEGADEEP, *words, cwd=ROOT) as other:
        for job in (one, other):
            assert states(job.communicate(timeout=200)[0]) == {"seed=0": "done", "seed=1": "done"}
            assert job.returncode == 0
    assert [(each / "train.log").read_text().count("$ megadeep train") for each in (first, second)] == [4, 1]
    assert [each["step"] for each in events(first, "resume")] == [
        each["step"] for each in events(first, "stop")
    ]
    reference = train(tmp_path / "plain", BRIEF, settings | {"train.callbacks": []}).column("loss")
    assert column(first, "loss") == reference != column(second, "loss")


@standin_only
def test_each_job_trains_on_its_own_gpus_and_cores(tmp_path):
    settings = {"run.device": "cuda", "train.steps": 1, "model.layers": 1}
    settings["train.callbacks"] = ["tests.sweep.callbacks:NotesItsShare"]
    words = sweep(tmp_path, settings, "--seeds=2", "--jobs=2")
    status, out, err = run(
        ROOT / "tests/standin/run.sh", *MEGADEEP, *words, env={"CUDA_VISIBLE_DEVICES": "1,3,4,6"}, cwd=ROOT
    )
    assert status == 0, out + err
    first, second = (events(tmp_path / f"seed={seed}", "share")[0] for seed in range(2))
    assert (first["gpus"], second["gpus"]) == ("1,3", "4,6")
    assert len(os.sched_getaffinity(0)) == 1 or not set(first["cores"]) & set(second["cores"])
    assert events(tmp_path / "seed=1", "start")[0]["device"] == "cuda"
