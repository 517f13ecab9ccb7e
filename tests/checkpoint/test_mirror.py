"""`checkpoint.mirror`, against a real S3 server."""

import json
import os
import shutil
import time
from functools import partial

import pytest
import torch

import megadeep
from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.checkpoint.mirror import Mirror
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import Url
from megadeep.errors import RunError, UserError
from tests import runs
from tests.checkpoint.s3 import SECRET, Server
from tests.commands import MEGADEEP, call, run, started, wait_until
from tests.gpu.support import GPU
from tests.runs import column, events, layout, overrides

pytestmark = pytest.mark.slow

SHAPE = {"model.layers": 2, "train.global_batch": 4, "checkpoint.every": 2, "checkpoint.keep": 2}
SHAPE |= {"checkpoint.mirror_seconds": 5}


@pytest.fixture(scope="module")
def server():
    with Server().serving() as serving, pytest.MonkeyPatch.context() as patch:
        for name, value in serving.environment.items():
            patch.setenv(name, value)
        yield serving


@pytest.fixture
def bucket(server):
    url, gate = server.new_bucket()
    yield url, gate
    gate.released.set()


@pytest.fixture
def train(server):
    return partial(runs.train, environment=server.environment)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("unbroken"), SHAPE)


class InStep(megadeep.Callback):
    """Lets each upload end before the next step, as it would between real saves."""

    def before_step(self, trainer):
        trainer.job.checkpoints.wait()
        assert trainer.job.checkpoints.finish(trainer._state) is None


def steps_at(url):
    return Mirror(Url(url)).steps()


def test_it_is_pruned_like_the_run_folder_and_gets_each_manifest_last(tmp_path, train, bucket, unbroken):
    url, gate = bucket
    settings = SHAPE | {"checkpoint.mirror": url, "checkpoint.keep_every": 3}
    mirrored = train(tmp_path, settings, layout(1, 2), callbacks=[InStep()])
    assert mirrored.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-6)
    assert [event["step"] for event in events(tmp_path, "upload")] == [2, 3, 4, 6, 8, 9, 10]
    assert steps_at(url) == Store(tmp_path).steps() == [10, 9, 6, 3]
    names = [path.rpartition("/")[2] for path in gate.writes if "step-00000010" in path]
    assert (sorted(names[:2]), names[2:]) == (
        ["rank-00000.safetensors", "rank-00001.safetensors"],
        ["manifest.json"],
    )
    for file in Store(tmp_path).path(10).iterdir():
        assert (Mirror(Url(url)).path(10) / file.name).read_bytes() == file.read_bytes()


def test_a_run_killed_in_an_upload_goes_on_from_the_mirror_on_another_layout(tmp_path, server, train, bucket):
    (url, gate), folder = bucket, tmp_path / "run"
    settings = SHAPE | {"train.steps": 40, "checkpoint.every": 0}
    expected = train(tmp_path / "unbroken", settings).column("loss")
    train(folder, settings, layout(2), {"checkpoint.mirror": url, "train.stop_after": 15})
    gate.holds = gate.refuses = lambda method, path: (
        method == "PUT" and path.endswith("rank-00001.safetensors")
    )
    words = overrides(folder, settings, layout(2), {"checkpoint.mirror": url, "train.stop_after": 30})
    with started(*MEGADEEP, "train", PUBLISHED, *words, env=server.environment) as job:
        wait_until(
            lambda: gate.holding.is_set() and any("30/rank-00000" in path for path in gate.writes), job
        )
    shutil.rmtree(folder)
    gate.holds = gate.refuses = lambda method, path: False
    assert steps_at(url) == [15]
    resumed = train(folder, settings, GPU, layout(1, 2, 2), {"checkpoint.mirror": url})
    assert f"resuming from {url}/checkpoints/step-00000015" in resumed.output
    assert resumed.column("loss") == pytest.approx(expected, rel=1e-4)
    assert {name.partition("/")[0][-2:] for name in Url(f"{url}/checkpoints").sizes()} == {"15", "40"}


def test_a_store_that_is_down_stops_no_step_and_fails_the_end(tmp_path, server, train, bucket, unbroken):
    url, gate = bucket
    settings = SHAPE | {"checkpoint.mirror": url, "checkpoint.keep": 1}
    train(tmp_path, settings, {"train.stop_after": 2})
    gate.refuses = lambda method, path: method == "PUT"
    status, out, err = run(
        *MEGADEEP, "train", PUBLISHED, *overrides(tmp_path, settings), env=server.environment
    )
    assert (status, "is tried again" in err, "step-00000010 is saved, but not uploaded" in err) == (
        1,
        True,
        True,
    ), err
    assert (column(tmp_path, "loss"), steps_at(url)) == (unbroken.column("loss"), [2])
    gate.refuses = lambda method, path: False
    train(tmp_path, settings)
    assert steps_at(url) == [10]
    written = [
        out.encode(),
        err.encode(),
        *(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()),
    ]
    assert "not with …" in err and not any(SECRET.encode() in content for content in written)


class Releases(megadeep.Callback):
    """Opens the gate only when all steps are trained, by making a file that the test waits for."""

    def on_end(self, trainer):
        (trainer.job.folder.path / "trained").touch()


def test_a_slow_store_holds_up_no_step_and_no_pruning_takes_its_checkpoint(tmp_path, train, bucket):
    url, gate = bucket

    def holds(method, path):
        if method == "PUT" and "rank-" in path and not gate.holding.is_set():
            gate.holding.set()
            wait_until((tmp_path / "trained").exists)
            time.sleep(12)

    gate.holds = holds
    settings = {"checkpoint.mirror": url, "checkpoint.keep": 1, "train.steps": 200, "checkpoint.every": 10}
    assert "checkpoint.mirror is slow" in train(tmp_path, SHAPE, settings, callbacks=[Releases()]).output
    uploaded = [event["step"] for event in events(tmp_path, "upload")]
    assert (len(uploaded), uploaded[0] < 150, steps_at(url), Store(tmp_path).steps()) == (
        2,
        True,
        [200],
        [200],
    )


def test_another_runs_mirror_is_left_alone(tmp_path, train, bucket):
    url, gate = bucket
    settings = SHAPE | {"checkpoint.mirror": url, "train.stop_after": 2}
    train(tmp_path / "first", settings)
    train(tmp_path / "second", SHAPE, {"train.stop_after": 1})
    writes = len(gate.writes)
    with pytest.raises(UserError, match="holds the checkpoints of another run"):
        train(tmp_path / "second", settings)
    gate.refuses = lambda method, path: not (tmp_path / "third/metrics.jsonl").exists()
    with pytest.raises(RunError, match="holds the checkpoints of another run"):
        train(tmp_path / "third", settings, {"checkpoint.mirror_seconds": 8})
    assert len(gate.writes) == writes


def test_a_mirror_is_taken_over_only_on_purpose_and_then_shuts_out_the_old_folder(tmp_path, train):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror", "train.stop_after": 2}
    first = train(tmp_path / "first", settings)
    with pytest.raises(UserError, match="init_from starts a new run"):
        train(tmp_path / "second", settings, {"train.init_from": first.folder})
    with pytest.raises(UserError, match="is no mirror"):
        train(
            tmp_path / "second", {"checkpoint.mirror": train(tmp_path / "plain", {"train.steps": 0}).folder}
        )
    (tmp_path / "second").mkdir()
    (tmp_path / "second/metrics.jsonl").write_text('{"step": 1}\n')  # of a start that found the store down
    assert train(tmp_path / "second", settings, {"train.stop_after": 3}).column("step") == [1, 2, 3]
    with pytest.raises(UserError, match="holds the checkpoints of another run"):
        train(first.folder, settings)


def test_a_step_that_was_trained_again_is_uploaded_again(tmp_path, train):
    mirror, settings = tmp_path / "mirror", SHAPE | {"train.steps": 4}
    train(tmp_path / "run", settings, {"checkpoint.mirror": mirror})
    shutil.rmtree(Store(tmp_path / "run").path(4))
    train(tmp_path / "run", settings, {"optimizer.lr": 0.01})
    train(tmp_path / "run", settings, {"optimizer.lr": 0.01, "checkpoint.mirror": mirror})
    there, here = (Store(each).path(4) / "rank-00000.safetensors" for each in (mirror, tmp_path / "run"))
    assert there.read_bytes() == here.read_bytes()


class GoesBack(InStep):
    def before_step(self, trainer):
        super().before_step(trainer)
        if trainer.step == 6 and not trainer.progress.steps_given_up:
            trainer.roll_back(2)
            trainer.stop()


def test_a_rollback_reaches_into_the_mirror_and_removes_what_it_undid(tmp_path, train, unbroken):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror", "checkpoint.keep": 9}
    train(tmp_path / "lost", settings, {"train.stop_after": 5}, callbacks=[InStep()])
    train(tmp_path / "run", settings, callbacks=[GoesBack()])
    assert steps_at(str(tmp_path / "mirror")) == Store(tmp_path / "run").steps() == [3, 2]
    assert column(tmp_path / "run", "loss") == unbroken.column("loss")[:3]


def test_commands_take_a_url(capsys, tmp_path, train, bucket):
    url, _ = bucket
    local = train(tmp_path / "run", SHAPE, layout(2), {"checkpoint.mirror": url}).folder
    newest, older = (f"{url}/checkpoints/step-{step:08d}" for step in (10, 8))
    torch.testing.assert_close(
        *(megadeep.load(each).named_weights() for each in (url, local)), rtol=0, atol=0
    )
    assert json.loads(call(capsys, "inspect", f"{older}/", "--verify", "--json")[1])["step"] == 8
    assert call(capsys, "export", url, tmp_path / "out")[0] == 0
    assert call(capsys, "grow", url, tmp_path / "grown", "--layers", 4)[0] == 0
    assert load_config(tmp_path / "grown/config.yaml").checkpoint.mirror is None
    assert call(capsys, "average", newest, older, "--out", tmp_path / "mean")[0] == 0
    texts = [
        call(capsys, "generate", each, "--prompt", "a", "--max-new-tokens", 5)[1] for each in (url, local)
    ]
    assert texts[0] == texts[1]
    scored = json.loads(run(*MEGADEEP, "eval", url, "--json", env=os.environ)[1])
    assert scored["loss"] == pytest.approx(runs.lines(local / "metrics.jsonl")[-1]["valid_loss"], rel=1e-5)
    assert "taking the weights from s3://" in train(tmp_path / "next", SHAPE, {"train.init_from": url}).output
    Url(f"{newest}/rank-00001.safetensors").remove()
    assert json.loads(call(capsys, "inspect", url, "--json")[1])["step"] == 8
    assert "holds none" in call(capsys, "inspect", f"{url}/other")[2]


@pytest.mark.parametrize(
    "url", [f"s3://id:{SECRET}@bucket/run", f"az://box/run?sig={SECRET}", f"s3://a:b/{SECRET}@c"]
)
def test_a_url_with_credentials_is_refused_without_showing_them(capsys, url):
    for words in (("plan", PUBLISHED, f"checkpoint.mirror={url}"), ("inspect", url)):
        status, _, err = call(capsys, *words)
        assert (status, "in the environment" in err, SECRET[-8:] in err) == (2, True, False), err


def test_an_unknown_store_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match=r"checkpoint\.mirror: nowhere://a cannot be opened"):
        runs.train(tmp_path / "run", {"checkpoint.mirror": "nowhere://a"})
    assert not (tmp_path / "run").exists()
