"""What a release wrote opens whole in every later one. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import megadeep
from megadeep import load_config
from megadeep.checkpoint.reader import Checkpoint
from tests.commands import MEGADEEP, call, run
from tests.data.support import opened
from tests.data.test_examples import examples_in
from tests.runs import column, in_a_process

VERSION_1 = Path(__file__).parent / "fixtures/v1"
VERSION_2 = VERSION_1.with_name("v2")
# Three steps on two tensor ranks are stored. The last three are what a resume must log.
LOSSES = [6.304484, 5.805023, 5.821849, 6.02219, 5.947067, 5.863156]
LOSSES_2 = [5.4238095, 5.452748, 5.3749953, 5.216015]
MUON_LOSSES = [5.272441, 4.989349, 4.888566]
DEEP_LOSSES = [5.5656896, 5.6126827, 5.171801, 5.6242176, 5.5036812]


@pytest.mark.slow
def test_a_version_1_run_goes_on_with_its_dataset_and_its_own_config(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    assert load_config(str(folder / "run/config.yaml")).parallel.tensor == 2
    moved = ["run.dir=run", "data.train=squares", "parallel.tensor=1", "run.device=cpu"]
    status, _, err = run(*MEGADEEP, "train", "run/config.yaml", *moved, "train.stop_after=null", cwd=folder)
    assert status == 0, err
    assert column(folder / "run", "loss") == pytest.approx(LOSSES, rel=1e-5)


def _resume(config_file, overrides):
    return megadeep.Trainer(
        load_config(config_file, [*overrides, "train.stop_after=null", "run.device=cpu"])
    ).fit()


def test_a_version_1_run_keeps_its_learning_rate_multipliers(tmp_path):
    """14 layers of `deepnorm-skip`, so that both are below 1. The losses are the first release's own."""
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    in_a_process(_resume, folder / "deep/config.yaml", [f"data.train={folder / 'squares'}"])
    assert column(folder / "deep", "loss")[3:] == pytest.approx(DEEP_LOSSES, rel=1e-6)


def test_a_version_2_run_goes_on_from_its_changed_blend_with_its_callbacks_state(tmp_path):
    folder, sources = (
        shutil.copytree(VERSION_2, tmp_path / "v2"),
        [VERSION_1 / "squares", VERSION_2 / "cubes.txt"],
    )
    blend = [f"data.train.{number}.path={path}" for number, path in enumerate(sources)]
    result = in_a_process(_resume, folder / "run/config.yaml", blend)
    assert column(folder / "run", "loss")[4:] == pytest.approx(LOSSES_2, rel=1e-6)
    assert (
        result.metrics["counted"],
        Checkpoint(VERSION_2 / "run/checkpoints/step-00000004").manifest.version,
    ) == (8, 2)


def test_a_version_2_muon_run_goes_on_with_the_momentum_of_its_two_data_ranks(tmp_path):
    folder = shutil.copytree(VERSION_2 / "muon", tmp_path / "muon")
    in_a_process(_resume, folder / "config.yaml", [f"data.train={VERSION_1 / 'squares'}", "parallel.data=1"])
    assert column(folder, "loss")[3:] == pytest.approx(MUON_LOSSES, rel=1e-5)


@pytest.mark.parametrize(("name", "key", "value"), [("run", "step", 3), ("squares", "documents", 60)])
def test_version_1_files_verify(capsys, name, key, value):
    status, out, _ = call(capsys, "inspect", VERSION_1 / name, "--verify", "--json")
    assert (status, json.loads(out)[key]) == (0, value)


def test_a_version_2_dataset_keeps_its_examples_and_their_template():
    data = opened(VERSION_2 / "examples", seq_len=32, valid=0)
    assert examples_in(data) == ["2+2=«4<|end|>»", "<user>a<|end|><assistant>«b<|end|>»"]
    assert data.tokenizer.chat.render([{"role": "user", "content": "a"}]) == "<user>a<|end|>"
