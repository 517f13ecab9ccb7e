"""Which runs a command stands for, and which commands are refused before any run starts."""

import re

import pytest

from megadeep import load_config
from megadeep.config.loading import unstated_keys
from megadeep.sweep import local
from megadeep.sweep.grid import plan_runs
from tests.commands import call


def planned(folder, *varied, seeds=None, fixed=(), config="tiny"):
    return plan_runs(str(config), folder, fixed, varied, seeds)


def test_keys_vary_together_or_in_every_combination_and_the_seed_changes_last(tmp_path):
    varied = ("optimizer.lr=1e-2,null", "model.layers,model.hidden=4:64,16:32")
    runs = planned(tmp_path, *varied, seeds=2, fixed=["run.seed=5"])
    shapes = [(run.config.run.seed, run.config.model.layers, run.config.model.hidden) for run in runs]
    assert shapes == [(5, 4, 64), (5, 16, 32)] * 2 + [(6, 4, 64), (6, 16, 32)] * 2
    assert runs[0].folder == tmp_path / "model.hidden=64,model.layers=4,optimizer.lr=0.01,seed=5"
    assert runs[-1].folder == tmp_path / "model.hidden=32,model.layers=16,optimizer.lr=null,seed=6"


def test_a_name_depends_on_neither_order_nor_spelling_nor_the_other_runs(tmp_path):
    (first,) = planned(tmp_path, "optimizer.lr=1e-2", "optimizer.clip_norm=1.0", 'model.norm="rmsnorm"')
    varied = ("model.norm=rmsnorm", "optimizer.clip_norm,run.seed=1:0", "optimizer.lr=0.5, 0.010")
    assert planned(tmp_path, *varied)[1].name == first.name


def test_values_may_hold_separators_and_still_get_safe_names_of_their_own(tmp_path):
    paths = [
        "builtin:python-docs",
        "/a/b",
        "/a-b",
        "/a b",
        "/it's",
        "/é",
        "/è",
        "/1" + "x" * 300,
        "/2" + "x" * 300,
    ]
    runs = planned(tmp_path, f"data.train={','.join(paths)},'/a,b'")
    assert [run.config.data.train for run in runs] == [*paths, "/a,b"]
    pairs = planned(tmp_path, 'optimizer.name,optimizer.betas="a.b:Lion":[0.8,0.9],muon:[0.7, 0.9]')
    found = [(run.config.optimizer.name, run.config.optimizer.betas) for run in pairs]
    assert found == [("a.b:Lion", (0.8, 0.9)), ("muon", (0.7, 0.9))]
    long = planned(tmp_path, *(f"train.benchmarks.{letter * 90}=/a,/b" for letter in "xyz"))
    for run in (*runs, *pairs, *long):
        assert run.folder.parent == tmp_path and re.fullmatch(r"[\w.,=+-]{1,255}", run.name, re.ASCII)
        run.folder.mkdir()


def test_a_runs_copy_of_the_config_means_what_the_users_files_meant(tmp_path):
    base = tmp_path / "base.yaml"
    base.write_text(
        "extends: tiny\nmodel: {heads: null}\ntrain: {tokens: 9000}\n"
        "phases: [{after_tokens: 4000, set: {optimizer.lr: 1e-3}}]"
    )
    (run,) = planned(tmp_path, "model.hidden=128", config=base, fixed=["data.train=text.txt"])
    direct = load_config(base, run.overrides)
    base.unlink()
    (tmp_path / "copy.yaml").write_text(run.config_text())
    copied = load_config(tmp_path / "copy.yaml", run.overrides)
    assert copied == direct
    assert unstated_keys(copied) == unstated_keys(direct)
    assert copied.provenance.derived == direct.provenance.derived


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary model.layers", "must look like KEY=A,B"),
        ("--vary model.layers=1,,2", "an empty value"),
        ("--vary model.layer=1,2", "did you mean model.layers?"),
        ("--vary model.layers=1,x", "with model.layers=x: "),
        ("--vary train.micro_batch=4,5", "with train.micro_batch=5: train.global_batch=16 must be"),
        ("--vary model.layers,model.hidden=4:64,16", "has 2 keys, but 16 has 1 value"),
        ("--vary data.train,model.layers=builtin:hops:4", "a colon in quotes"),
        ("--vary optimizer.betas=[0.9,0.9", "override optimizer.betas"),
        ("--vary optimizer.lr=1e-2,0.01", "the same value twice"),
        ("--vary model.layers=1 --vary model.layers=2", "in two --vary"),
        ("--vary model.layers=1,2 model.layers=3", "both set and varied"),
        ("--vary run.seed=1,2 --seeds 2", "either --seeds or"),
        ("model.streams=1,2", "write --vary model.streams=1,2"),
        ("run.dir=x", "sets run.dir itself"),
        ("--sbatch=--time=5", "needs --slurm"),
        ("--out s3://bucket/runs", "--out is a URL"),
        (f"--out {__file__}/runs", "is a file"),
    ],
)
def test_a_mistake_is_one_error_before_any_run(capsys, tmp_path, words, message):
    status, out, err = call(capsys, "sweep", "tiny", "--out", tmp_path / "out", *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("jobs", "shares"),
    [(1, [""]), (2, ["45", "67"]), (3, ["4", "5", "6"]), (9, ["4", "5", "6", "7", "4", "5"])],
)
def test_jobs_share_out_the_visible_gpus(monkeypatch, tmp_path, jobs, shares):
    monkeypatch.setattr(local, "visible_gpus", lambda: list("4567"))
    assert ["".join(slot.gpus) for slot in local.slots_for(planned(tmp_path, seeds=6), jobs)] == shares


def test_a_layout_that_needs_more_than_its_share_of_gpus_is_refused(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(local, "visible_gpus", lambda: list("01"))
    status, _, err = call(capsys, "sweep", "tiny", "--out", tmp_path, "--vary=parallel.data=1,2", "--jobs=2")
    assert status == 2 and "parallel.data=2,seed=0 needs 2 GPUs, but --jobs 2 leaves each run 1" in err
    assert not list(tmp_path.iterdir())
