"""The text that real runs read when phases change data.seq_len."""

import json
import shutil

import pytest

import megadeep
from tests.commands import call
from tests.data.support import write_pair
from tests.runs import column, in_a_process, layout, train
from tests.test_stored_formats import VERSION_1, VERSION_3

BASE = {"model.layers": 2, "model.positions": "rope", "train.global_batch": 8, "train.steps": 9}
LONGER = [{"after_step": 5, "set": {"data.seq_len": 24}}, {"after_step": 7, "set": {"data.seq_len": 50}}]
# By the code that wrote the fixture, which knew no lanes: without a rollback, and with one.
STORED_LOSSES = {
    False: [5.711553, 5.374275, 5.185118, 5.021478, 4.827092],
    True: [5.723741, 5.469854, 5.260543, 5.099038, 4.92196],
}


@pytest.fixture
def settings(tmp_path):
    text = write_pair(tmp_path / "text", [[n * n % 251 for n in range(3000)]])
    return BASE | {"data.train": text, "model.vocab_size": 256, "data.valid": 0}


def positions_read(capsys, folder):
    found = []
    for step in column(folder, "step"):
        samples = json.loads(call(capsys, "inspect", folder, "--batch", step, "--json")[1])["samples"]
        found += [position for each in samples for position in range(each["start"], each["stop"])]
    return found


class GoBack(megadeep.Callback):
    def __init__(self, at, to, skip=range(0)):
        self.at, self.to, self.skip = at, to, skip

    def on_step(self, trainer, metrics):
        if trainer.step == self.at and not trainer.progress.steps_given_up:
            trainer.roll_back(self.to, skip=self.skip)


@pytest.mark.slow
def test_no_token_is_read_twice_on_any_layout_across_a_resume_and_a_rollback(tmp_path, settings, capsys):
    settings |= {"phases": LONGER}
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "split", settings, layout(data=2), {"train.stop_after": 3})
    split = train(tmp_path / "split", settings, layout(pipeline=2), callbacks=[GoBack(at=8, to=5)])
    assert split.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    read = positions_read(capsys, split.folder)
    assert len(set(read)) == len(read) == 8 * (5 * 16 + 2 * 24 + 2 * 50)
    assert "will repeat" not in whole.output + split.output


@pytest.mark.slow
def test_a_resume_after_skipped_samples_keeps_the_order(tmp_path, settings):
    """The rollback makes the first phase outlast the samples that were laid out for it."""
    other = write_pair(tmp_path / "other", [[n * 7 % 251 for n in range(2000)]])
    blend = [{"path": str(settings["data.train"]), "weight": 3}, {"path": str(other), "weight": 2}]
    settings |= {"data.train": blend, "phases": LONGER, "checkpoint.every": 1, "train.global_batch": 7}
    settings["train.micro_batch"] = 1
    callbacks = [GoBack(at=2, to=1, skip=range(7, 14))]
    whole = train(tmp_path / "whole", settings, callbacks=callbacks)
    train(tmp_path / "parts", settings, {"train.stop_after": 3}, callbacks=callbacks)
    parts = train(tmp_path / "parts", settings)
    assert "will skip 7 sequences" in whole.output
    assert parts.column("loss") == whole.column("loss")


def test_a_phase_that_is_added_too_late_is_warned_of_at_the_start(tmp_path, settings):
    train(tmp_path / "run", settings, {"train.stop_after": 2})
    run = train(tmp_path / "run", settings, {"phases": LONGER, "train.stop_after": 3})
    assert "from step 6 on, the new data.seq_len cuts" in run.output
    assert "21.3% of that data has been read already, and will repeat" in run.output
    assert "from step 8 on" not in run.output


def _go_on(folder, rolls_back):
    earlier = {"after_step": 2, "set": {"train.global_batch": 6, "optimizer.weight_decay": 0.5}}
    words = [f"data.train={VERSION_1 / 'squares'}", f"phases={json.dumps([earlier, *LONGER])}"]
    words += ["checkpoint.mirror=null", "train.stop_after=9", "run.device=cpu"]
    callbacks = [GoBack(at=5, to=None)] if rolls_back else []
    megadeep.Trainer(megadeep.load_config(folder / "config.yaml", words), callbacks).fit()


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_run_that_began_before_lanes_keeps_its_order_through_later_phases(tmp_path, rolls_back):
    folder = shutil.copytree(VERSION_3 / "phased", tmp_path / "phased")
    in_a_process(_go_on, folder, rolls_back)
    assert column(folder, "loss")[4:] == pytest.approx(STORED_LOSSES[rolls_back], rel=1e-5)
