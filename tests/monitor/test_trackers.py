import os

import pytest

from benchmarks.runs import PUBLISHED
from megadeep.config.training import MonitorConfig
from megadeep.errors import UserError
from megadeep.monitor import trackers
from tests.commands import MEGADEEP, run
from tests.runs import column, overrides


@pytest.mark.slow
def test_both_trackers_get_the_logs_and_follow_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    folder, settings = tmp_path / "run", {"monitor.tensorboard": True, "monitor.wandb": "depth"}
    for stop in (4, None):
        words = overrides(folder, settings, {"train.stop_after": stop})
        status, _, err = run(*MEGADEEP, "train", PUBLISHED, *words, env=offline)
        assert (status, err) == (0, "")

    board = reader.EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("loss")] == pytest.approx(column(folder, "loss"))
    assert [point.step for point in board.Scalars("layers/update_ratio_max")] == [2, 4, 6, 8, 10]
    parts = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    assert len(parts) == 2 and parts[0].name == parts[1].name
    assert repr(column(folder, "loss")[-1]).encode() in parts[1].read_bytes()


def test_a_tracker_that_fails_is_dropped_with_one_warning(tmp_path):
    pytest.importorskip("tensorboard")
    (tmp_path / "tensorboard").write_text("in the way")
    said = []
    copies = trackers.Trackers(MonitorConfig(tensorboard=True), tmp_path, {}, said.append)
    copies.start(0)
    copies.log({"step": 1, "loss": 1.0}, [])
    copies.close()
    assert len(said) == 1 and "logging to TensorBoard has failed" in said[0]


def test_a_missing_package_is_named_before_the_run(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        trackers.check_installed(MonitorConfig(wandb="depth"))
