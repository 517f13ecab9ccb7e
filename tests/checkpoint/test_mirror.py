"""`checkpoint.mirror`, against a real S3 server."""

import json
import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import megadeep
from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.checkpoint.mirror import Mirror
from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import Url
from megadeep.errors import MirrorUnavailable, RunError, UserError
from megadeep.report.logs import read_run
from tests import runs
from tests.checkpoint.s3 import SECRET, Server
from tests.checkpoint.test_damage import cut, flip, remove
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
    assert (status, "will be retried" in err, "step-00000010 is saved, but not uploaded" in err) == (
        75,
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
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    writes = len(gate.writes)
    for name in ("second", "empty", "copy"):
        with pytest.raises(UserError, match=f"belongs to another run, the one in {tmp_path / 'first'}"):
            train(tmp_path / name, settings)
    shutil.rmtree(tmp_path / "first")
    phased = {"phases": [{"after_step": 4, "set": {"optimizer.lr": 1e-3}}]}
    for change in ({"run.seed": 1}, {"optimizer.lr": 1e-3}, {"data.train": __file__}, phased):
        with pytest.raises(UserError, match=f"belongs to another run, which has {next(iter(change))}="):
            train(tmp_path / "first", settings, change)
    with pytest.raises(UserError, match=r"init_from=.* would have no effect"):
        train(tmp_path / "first", settings, {"train.init_from": tmp_path / "second"})
    assert (len(gate.writes), (tmp_path / "first").exists()) == (writes, False)


def test_other_text_in_files_of_the_same_name_is_another_run(tmp_path, train):
    for name in ("first", "moved", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.txt").write_text(
            " ".join(str(n * (2 + (name == "other"))) for n in range(999))
        )

    def start(name, steps):
        settings = {"checkpoint.mirror": tmp_path / "mirror", "data.train": tmp_path / name / "train.txt"}
        settings |= {"phases": [{"after_step": 3, "set": {"data.train": __file__}}]}
        return train(tmp_path / "run", SHAPE, settings, {"train.stop_after": steps})

    shutil.rmtree(start("first", 2).folder)
    with pytest.raises(UserError, match="belongs to another run, which has other data"):
        start("other", 3)
    shutil.rmtree(start("moved", 3).folder)
    assert start("moved", 4).column("step") == [1, 2, 3, 4]


def test_a_path_through_a_file_is_a_mistake_and_no_outage(tmp_path, train):
    with pytest.raises(UserError, match=r"test_mirror\.py is a file, not a folder"):
        train(tmp_path, SHAPE, {"checkpoint.mirror": f"{__file__}/mirror"})


def test_with_no_answer_an_empty_folder_waits_and_a_full_one_goes_on(tmp_path, server, train, bucket):
    url, gate = bucket
    settings = SHAPE | {"checkpoint.mirror": url}
    train(tmp_path / "run", settings, {"train.stop_after": 2})
    gate.refuses = lambda method, path: True
    words = overrides(tmp_path / "empty", settings, layout(2))
    status, _, err = run(*MEGADEEP, "train", PUBLISHED, *words, env=server.environment)
    assert (status, "has not answered" in err, (tmp_path / "empty").exists()) == (75, True, False)
    with pytest.raises(MirrorUnavailable, match="step-00000010 is saved, but not uploaded"):
        train(tmp_path / "run", settings)


def _command_in(folder, words):
    os.chdir(folder)
    megadeep.Trainer(load_config(PUBLISHED, words)).fit()


def test_the_same_command_goes_on_from_another_working_folder_and_shuts_out_the_old_one(tmp_path, unbroken):
    words = overrides("runs/a", SHAPE, {"checkpoint.mirror": tmp_path / "mirror"})
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    runs.in_a_process(_command_in, tmp_path / "old", [*words, "train.stop_after=3"])
    with pytest.raises(UserError, match="belongs to another run"):
        runs.in_a_process(_command_in, tmp_path / "new", words)
    (tmp_path / "old").rename(tmp_path / "unmounted")
    runs.in_a_process(_command_in, tmp_path / "new", words)
    assert column(tmp_path / "new/runs/a", "loss") == unbroken.column("loss")
    (tmp_path / "unmounted").rename(tmp_path / "old")
    with pytest.raises(UserError, match=r"belongs to this run's copy in .*/new/runs/a"):
        runs.in_a_process(_command_in, tmp_path / "old", words)


def test_its_record_in_an_empty_folder_goes_on_there_with_any_settings(tmp_path, train):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror"}
    shutil.rmtree(train(tmp_path / "lost", settings, {"train.stop_after": 3}).folder)
    (tmp_path / "found").mkdir()
    shutil.copy(tmp_path / "mirror/mirror.json", tmp_path / "found")
    assert "resuming from" in train(tmp_path / "found", settings, {"optimizer.lr": 1e-3}).output
    assert column(tmp_path / "found", "step") == list(range(1, 11))


class AnotherJobComes(InStep):
    def before_step(self, trainer):
        super().before_step(trainer)
        if trainer.step == 3:
            record = Path(trainer.config.checkpoint.mirror, "mirror.json")
            record.write_text(json.dumps(json.loads(record.read_text()) | {"job": "another"}))
            InStep.before_step = lambda self, trainer: time.sleep(0.1)


def test_a_job_whose_mirror_is_taken_over_stops_and_writes_no_more_there(tmp_path, train):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror", "train.steps": 500}
    with pytest.raises(UserError, match="is saved, but not uploaded: another job has taken"):
        train(tmp_path / "run", settings, callbacks=[AnotherJobComes()])
    assert steps_at(str(tmp_path / "mirror")) == [2]
    assert Store(tmp_path / "run").steps()[0] == column(tmp_path / "run", "step")[-1] < 500


@pytest.mark.parametrize(
    "held", ["config.yaml", "metrics.jsonl", "checkpoints/step-00001000/model.pt", "run.json"]
)
def test_a_place_in_which_something_would_be_overwritten_is_refused(tmp_path, held):
    (file := tmp_path / "backup" / held).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(UserError, match=f"^checkpoint.mirror=.*holds {held.removesuffix('/model.pt')}"):
        runs.train(tmp_path / "run", {"checkpoint.mirror": tmp_path / "backup"})
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]


def test_so_is_the_disk_that_the_runs_checkpoints_link_to_and_a_chain_of_urls(tmp_path):
    (tmp_path / "disk/checkpoints").mkdir(parents=True)
    (tmp_path / "checkpoints").symlink_to(tmp_path / "disk/checkpoints")
    for mirror, message in (
        (tmp_path / "disk", "is the run's own"),
        (f"simplecache::file://{tmp_path}", "a chain"),
    ):
        with pytest.raises(UserError, match=message):
            runs.train(tmp_path, {"checkpoint.mirror": mirror})


def test_a_store_that_refuses_to_delete_is_noticed_and_what_a_rollback_undid_never_counts(
    tmp_path, train, bucket
):
    url, gate = bucket
    gate.refuses = lambda method, path: method == "DELETE"
    settings = SHAPE | {"checkpoint.mirror": url, "checkpoint.keep": 9}
    output = train(tmp_path / "run", settings, callbacks=[GoesBack()]).output
    assert f"cannot remove {url}/checkpoints/step-00000004/manifest.json" in output
    assert (steps_at(url), sorted(Mirror(Url(url)).listing())) == ([2], [2, 4])
    shutil.rmtree(tmp_path / "run")
    gate.refuses = lambda method, path: False
    assert (
        "step-00000002" in train(tmp_path / "run", settings, {"train.stop_after": 3}).output.splitlines()[0]
    )
    assert sorted(Mirror(Url(url)).listing()) == [2, 3]


@pytest.mark.parametrize("harm", [flip, cut, remove])
def test_a_damaged_checkpoint_is_taken_from_the_mirror(tmp_path, train, unbroken, harm):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror"}
    train(tmp_path / "run", settings, {"train.stop_after": 6})
    harm(Store(tmp_path / "run").path(6) / "rank-00000.safetensors")
    resumed = train(tmp_path / "run", settings, layout(data=2), {"train.micro_batch": 1})
    assert events(resumed.folder, "resume")[0]["checkpoint"] == f"{tmp_path}/mirror/checkpoints/step-00000006"
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)


def test_a_folder_from_an_old_backup_goes_on_from_the_mirrors_newer_checkpoint(tmp_path, train, unbroken):
    settings, folder = SHAPE | {"checkpoint.mirror": tmp_path / "mirror"}, tmp_path / "run"
    shutil.copytree(train(folder, settings, {"train.stop_after": 2}).folder, tmp_path / "backup")
    shutil.rmtree(train(folder, settings, {"train.stop_after": 7}).folder)
    with pytest.raises(UserError, match="which has trained further since"):
        train(tmp_path / "backup", settings)
    resumed = train((tmp_path / "backup").rename(folder), settings)
    assert (events(folder, "resume")[-1]["step"], resumed.column("loss")) == (7, unbroken.column("loss"))


def test_an_old_checkpoint_that_lacks_a_file_blocks_no_other(tmp_path, train):
    settings = SHAPE | {"checkpoint.keep_every": 2}
    train(tmp_path / "run", settings, {"train.stop_after": 4})
    remove(Store(tmp_path / "run").path(2) / "rank-00000.safetensors")
    output = train(tmp_path / "run", settings, {"checkpoint.mirror": tmp_path / "mirror"}).output
    assert output.count("step 2 is left out of checkpoint.mirror") == 1
    assert steps_at(str(tmp_path / "mirror")) == [10, 8, 6, 4]


class Removes(InStep):
    def __init__(self, folder):
        self.folder = folder

    def before_step(self, trainer):
        if trainer.step <= 7:
            super().before_step(trainer)
        if trainer.step == 7:
            shutil.rmtree(self.folder)


def test_a_mirror_that_is_emptied_gets_its_milestones_again(tmp_path, train):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror", "checkpoint.keep_every": 2}
    assert (
        "has been emptied"
        in train(tmp_path / "run", settings, callbacks=[Removes(tmp_path / "mirror")]).output
    )
    assert steps_at(str(tmp_path / "mirror")) == [10, 8, 6, 4, 2]


def test_a_rescued_run_goes_on_with_its_mirror_and_gets_its_logs_back(tmp_path, train):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror"}
    with pytest.raises(RunError, match=r"to resume, .* the config\.yaml in that folder"):
        train(tmp_path / "run", settings, callbacks=[Removes(tmp_path / "run")])
    (rescued,) = tmp_path.glob("run.rescued-*")
    train(rescued, settings)
    assert steps_at(str(tmp_path / "mirror"))[0] == 10
    assert column(tmp_path / "mirror", "step")[:6] == [1, 2, 3, 4, 5, 6]


def test_after_a_signal_a_frozen_store_is_waited_for_only_briefly(tmp_path, server, bucket):
    url, gate = bucket
    gate.holds = lambda method, path: method == "PUT" and "rank-" in path
    words = overrides(tmp_path, SHAPE, {"checkpoint.mirror": url, "train.steps": 10**6})
    with started(*MEGADEEP, "train", PUBLISHED, *words, env=server.environment) as job:
        wait_until(gate.holding.is_set, job)
        job.send_signal(signal.SIGUSR1)
        _, err = job.communicate(timeout=100)
    assert (job.returncode, "is saved, but not uploaded" in err) == (75, True)
    assert Store(tmp_path).steps()[0] == column(tmp_path, "step")[-1]


def test_a_long_read_fetches_ahead_and_any_read_gives_the_files_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("megadeep.checkpoint.url._READ_BYTES", 100)
    pick, asked, read = random.Random(0), [], Url.read_bytes
    (tmp_path / "file").write_bytes(content := pick.randbytes(5000))
    monkeypatch.setattr(
        Url, "read_bytes", lambda url, start, stop: asked.append(start) or read(url, start, stop)
    )
    with Url(str(tmp_path / "file")).open("rb") as file:
        assert (file.raw.read(100), asked) == (content[:100], [0])
        assert b"".join(file.raw.read(100) for _ in range(10)) == content[100:1100]
        wait_until(lambda: max(asked) >= 1700)
    with Url(str(tmp_path / "file")).open("rb") as file:
        for start, size in ((pick.randrange(5100), pick.randrange(900)) for _ in range(200)):
            file.seek(start)
            assert file.read(size) == content[start : start + size]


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
        if trainer.step == 5:
            trainer.roll_back(2)
            trainer.stop()


def test_a_rollback_reaches_into_the_mirror_and_removes_what_it_undid(tmp_path, train, unbroken):
    settings = SHAPE | {"checkpoint.mirror": tmp_path / "mirror", "checkpoint.keep": 9}
    shutil.rmtree(train(tmp_path / "run", settings, {"train.stop_after": 5}, callbacks=[InStep()]).folder)
    train(tmp_path / "run", settings, callbacks=[GoesBack()])
    assert steps_at(str(tmp_path / "mirror")) == Store(tmp_path / "run").steps() == [2]
    assert column(tmp_path / "run", "loss") == unbroken.column("loss")[:2]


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


def test_report_and_inspect_batch_read_a_mirror_as_they_read_its_folder(capsys, tmp_path, bucket, train):
    url, folder = bucket[0], train(tmp_path / "run", SHAPE, {"checkpoint.mirror": bucket[0]}).folder
    batches = [call(capsys, "inspect", place, "--batch=7") for place in (url, folder)]
    assert batches[0] == batches[1] and batches[0][1].startswith("sample 24:")
    assert read_run(Url(url)).curves["loss"].values.tolist() == column(folder, "loss")
    assert call(capsys, "report", url, folder, "--out", tmp_path / "report.html")[0] == 0
    assert f"<title>{url}, run</title>" in (tmp_path / "report.html").read_text()
    for words in (("inspect", "--batch=1"), ("report", "--out", tmp_path / "report.html")):
        status, _, err = call(capsys, *words, f"{url}/other")
        assert (status, f"{url}/other" in err) == (2, True), err


@pytest.mark.parametrize(
    "url", [f"s3://id:{SECRET}@bucket/run", f"az://box/run?sig={SECRET}", f"s3://a:b/{SECRET}@c"]
)
def test_a_url_with_credentials_is_refused_without_showing_them(capsys, url):
    for words in (
        ("plan", PUBLISHED, f"checkpoint.mirror={url}"),
        ("inspect", url),
        ("inspect", url, "--batch=1"),
        ("report", url),
    ):
        status, _, err = call(capsys, *words)
        assert (status, "in the environment" in err, SECRET[-8:] in err) == (2, True, False), err


def test_an_unknown_store_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match=r"checkpoint\.mirror: nowhere://a cannot be opened"):
        runs.train(tmp_path / "run", {"checkpoint.mirror": "nowhere://a"})
    assert not (tmp_path / "run").exists()
