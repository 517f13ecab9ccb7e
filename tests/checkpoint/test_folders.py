"""Ordinary decisions about checkpoints and run folders lose nothing in silence."""

import dataclasses
import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import megadeep
from benchmarks.runs import PUBLISHED
from megadeep import multipliers, rules
from megadeep.checkpoint import saver
from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import RunError, UserError
from tests.checkpoint.test_damage import rewrite
from tests.commands import ENVIRONMENT, MEGADEEP
from tests.runs import assert_same_bits, column, events, in_a_process, layout, overrides, small_config, train
from tests.train.parts import At

SHORT = {"model.layers": 2, "train.micro_batch": 6, "checkpoint.every": 1, "checkpoint.keep": 1}


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    return train(tmp_path_factory.mktemp("halfway"), SHORT, {"train.stop_after": 5, "checkpoint.keep": 3})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), SHORT)


@pytest.fixture
def folder(tmp_path, halfway):
    return shutil.copytree(halfway.folder, tmp_path / "run")


def test_milestones_outlast_starts_without_keep_every(tmp_path):
    train(tmp_path, SHORT, {"checkpoint.keep_every": 2, "train.stop_after": 5})
    train(tmp_path, SHORT, {"train.stop_after": 7})
    train(tmp_path, SHORT)
    assert saved_steps(tmp_path) == [2, 4, 10]


@pytest.mark.parametrize("on_spike", ["ignore", "stop", "rollback"])
def test_a_diverged_run_ends_with_an_error_and_keeps_its_last_healthy_checkpoint(folder, on_spike):
    healthy = contents(folder / "checkpoints/step-00000005")
    with pytest.raises(RunError, match=r"not finite.*the last healthy checkpoint is .*step-00000005"):
        train(folder, SHORT, {"optimizer.lr": 4e3, "train.steps": 60, "monitor.on_spike": on_spike})
    assert contents(folder / "checkpoints/step-00000005") == healthy
    assert not events(folder, "end")


def _a_disk_for_three_checkpoints(trainer):
    write = saver.Saver._write_own

    def write_if_room(self, scratch, state):
        if len(self.store.steps()) >= 3:
            raise RunError(f"cannot write {scratch}: {os.strerror(errno.ENOSPC)}")
        return write(self, scratch, state)

    saver.Saver._write_own = write_if_room


def test_a_lower_keep_gets_a_run_going_on_a_full_disk(folder, finished):
    with pytest.raises(RunError, match=r"No space left.*lower checkpoint\.keep"):
        train(folder, SHORT, {"checkpoint.keep": 3}, before=_a_disk_for_three_checkpoints)
    resumed = train(folder, SHORT, {"checkpoint.keep": 2}, before=_a_disk_for_three_checkpoints)
    assert_same_bits(resumed.last, finished.last)


def _fit(config_file):
    return megadeep.Trainer(megadeep.load_config(config_file, ["train.stop_after=null"])).fit()


def test_a_copied_run_goes_on_in_the_copy(folder, halfway, finished):
    original = contents(halfway.folder)
    assert in_a_process(_fit, folder / "config.yaml").checkpoint == folder / "checkpoints/step-00000010"
    assert column(folder, "loss") == finished.column("loss")
    assert contents(halfway.folder) == original


def _delete(trainer):
    shutil.rmtree(Path(trainer.config.run.dir))


def _delete_the_checkpoints(trainer):
    shutil.rmtree(trainer.checkpoint(0).parent)


def _move(trainer):
    Path(trainer.config.run.dir).rename(Path(trainer.config.run.dir).with_name("moved"))


def _replace(trainer):
    _move(trainer)
    shutil.copytree(Path(trainer.config.run.dir).with_name("moved"), Path(trainer.config.run.dir))


@pytest.mark.parametrize("action", [_delete, _move, _replace, _delete_the_checkpoints])
def test_a_run_whose_folder_goes_away_ends_and_saves_itself_beside_it(tmp_path, finished, action):
    settings = SHORT | layout(pipeline=2) | {"checkpoint.every": 2, "checkpoint.mode": "stream"}
    with pytest.raises(RunError, match=r"was moved, deleted or emptied.*Step 4 is saved in .*run\.rescued-"):
        train(tmp_path / "run", settings, callbacks=[At(4, action)])
    assert (tmp_path / "run").exists() == (action in (_replace, _delete_the_checkpoints))
    (rescued,) = tmp_path.glob("run.rescued-*")
    assert megadeep.load_config(rescued / "config.yaml").run.dir == str(rescued)
    assert train(rescued, SHORT).column("loss") == pytest.approx(finished.column("loss")[4:], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer.lr": 0.1}, "optimizer.lr"),
        ({"run.seed": 3}, "run.seed"),
        ({"data.train": __file__, "data.valid": 0}, "the new data"),
    ],
)
def test_a_setting_that_would_train_no_step_is_refused(tmp_path, folder, finished, change, named):
    done = shutil.copytree(finished.folder, tmp_path / "done")
    for run, limit, settings in ((done, "steps", {}), (folder, "stop_after", {"train.stop_after": 5})):
        before = contents(run)
        with pytest.raises(UserError, match=rf"^{named} would apply to no step.*Raise train\.{limit}"):
            train(run, SHORT, change, settings)
        assert contents(run) == before


def test_config_yaml_holds_only_settings_that_have_trained(folder):
    before = (folder / "config.yaml").read_bytes()
    (folder / "STOP").touch()
    train(folder, SHORT, {"optimizer.lr": 0.1})
    assert (folder / "config.yaml").read_bytes() == before
    train(folder, SHORT, {"optimizer.lr": 0.002})
    assert megadeep.load_config(folder / "config.yaml").optimizer.lr == 0.002


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"hidden":32', '"hidden":32,"loops":8', "model.loops is unknown here"),
        ('"activation":"gelu"', '"activation":"mish"', "model.activation is not accepted here"),
        ('"block_bytes"', '"novelty":1,"block_bytes"', "novelty is unknown here"),
    ],
)
def test_a_checkpoint_from_another_version_is_not_called_damaged(folder, old, new, message):
    rewrite(folder / "checkpoints/step-00000005", old, new)
    with pytest.raises(UserError, match=f"is whole, but its {message}"):
        train(folder, SHORT)
    assert saved_steps(folder) == [3, 4, 5]


def test_nor_is_one_that_is_pruned_while_it_is_read(folder):
    checkpoint = Checkpoint(path := folder / "checkpoints/step-00000003")
    shutil.rmtree(path)
    for read in (checkpoint.verify, lambda: Checkpoint(path)):
        with pytest.raises(RunError, match="was removed while it was being read"):
            read()


def _resume_under_other_formulas(config):
    rules.RULES["deepnorm"] = dataclasses.replace(
        rules.RULES["deepnorm"],
        constants=lambda depth: rules.Constants(3.0, 0.1),
    )
    multipliers._derived = lambda *arguments: multipliers.Multipliers(0.01)
    megadeep.Trainer(config).fit()
    return megadeep.load(config.run.dir).spec.constants


def test_an_upgrade_of_the_formulas_changes_new_runs_only(tmp_path, folder, finished):
    constants = in_a_process(_resume_under_other_formulas, small_config(folder, SHORT))
    assert constants == {"decoder": (4**0.25, 16**-0.25)}
    assert column(folder, "loss") == finished.column("loss")
    in_a_process(_resume_under_other_formulas, small_config(tmp_path / "new", SHORT))
    assert column(tmp_path / "new", "loss") != pytest.approx(finished.column("loss"), rel=1e-3)


def test_a_model_far_too_large_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match=r"model\.hidden=1000000.*cannot fit"):
        train(tmp_path / "run", {"model.hidden": 1_000_000})
    assert not (tmp_path / "run").exists()


def _allocate_too_much(trainer):
    import torch

    torch.empty(1 << 60, dtype=torch.uint8)


def _fit_with(config, callback):
    megadeep.Trainer(config, [callback]).fit()


def test_running_out_of_memory_is_one_message(tmp_path):
    with pytest.raises(RunError, match=r"ran out of memory; lower train\.micro_batch"):
        in_a_process(_fit_with, small_config(tmp_path, SHORT), At(1, _allocate_too_much))


@pytest.mark.slow
def test_closed_standard_streams_do_not_stop_a_run(tmp_path, finished):
    command = [
        "bash",
        "-c",
        '"$@" <&- >&- 2>&-',
        "-",
        *MEGADEEP,
        "train",
        PUBLISHED,
        *overrides(tmp_path, SHORT),
    ]
    assert subprocess.run(command, env=ENVIRONMENT).returncode == 0
    assert column(tmp_path, "loss") == finished.column("loss")
    assert Path(tmp_path, ".lock").read_text().count("\n") == 1
