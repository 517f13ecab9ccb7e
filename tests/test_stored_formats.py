"""What a release wrote opens whole in every later one. The fixtures are never regenerated."""

import json
import os
import shutil
from pathlib import Path

import pytest

import megadeep
from megadeep import load_config
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store, candidates
from tests.commands import MEGADEEP, call, run
from tests.data.support import opened
from tests.data.test_examples import examples_in
from tests.runs import assert_same_bits, column, events, in_a_process

VERSION_1 = Path(__file__).parent / "fixtures/v1"
VERSION_2, VERSION_3 = VERSION_1.with_name("v2"), VERSION_1.with_name("v3")
# Three steps on two tensor ranks are stored. The last three are what a resume must log.
LOSSES = [6.304484, 5.805023, 5.821849, 6.02219, 5.947067, 5.863156]
LOSSES_2 = [5.4238095, 5.452748, 5.3749953, 5.216015]
MUON_LOSSES = [5.272441, 4.989349, 4.888566]
OWN_LOSSES = [5.752732, 5.492662, 5.430459]
PHASED_LOSSES = [6.205549, 5.667896, 5.712627, 5.708725, 5.317809, 5.318491, 5.147324]
LOSSES_3 = [6.568902, 6.635855, 6.34985, 5.341542, 5.866268, 5.484312, 5.283142]
STREAMS_LOSSES = [1.9690484, 1.7594643, 1.7539374]
EXPERTS_LOSSES = [3.0372006, 2.9672055, 3.0004571]
GROWN_LOSSES = [5.708725, 5.298464, 5.280768]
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


def test_a_version_2_run_goes_on_training_a_users_3_d_weight_at_a_vectors_rate(tmp_path):
    folder = shutil.copytree(VERSION_2 / "own", tmp_path / "own")
    for last in (4, 6):  # The second start reads what this release has saved.
        words = [f"data.train={VERSION_1 / 'squares'}", f"train.stop_after={last}"]
        in_a_process(_command_in, tmp_path, str(folder / "config.yaml"), words)
    assert column(folder, "loss")[3:] == pytest.approx(OWN_LOSSES, rel=1e-5)


def _command_in(folder, config, words):
    os.chdir(folder)
    megadeep.Trainer(load_config(config, [*words, "run.device=cpu"])).fit()


@pytest.fixture
def version_2(tmp_path):
    for file in VERSION_1.glob("squares.*"):
        shutil.copy(file, tmp_path)
    return shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)


def test_a_run_of_a_shipped_config_goes_on_by_that_name_though_the_config_has_changed(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    words = [
        "run.dir=deep",
        "data={train: squares, valid: 0.1, seq_len: 8}",
        "optimizer={lr: 0.05, warmup_steps: 1}",
    ]
    words += ["model={layers: 14, hidden: 4, heads: 1, ffn_hidden: 4, norm: rmsnorm, dropout: 0.1}"]
    words += ["train={steps: 8, global_batch: 4}"]
    in_a_process(_command_in, folder, "tiny-skip", [*words, "train.stop_after=5"])
    in_a_process(_command_in, folder, "deep/config.yaml", ["train.stop_after=6"])
    in_a_process(_command_in, folder, "tiny-skip", words)
    assert column(folder / "deep", "loss")[3:] == pytest.approx(DEEP_LOSSES, rel=1e-6)
    with pytest.raises(megadeep.UserError, match=r"^model\.residual cannot change"):
        in_a_process(_command_in, folder, "tiny", words)


PHASED = ["run.dir=phased", "checkpoint.mirror=mirror", "train.global_batch=2", "train.stop_after=7"]


def test_a_version_2_run_keeps_its_warm_up_its_phase_its_mirror_and_its_phases_end(version_2):
    """Its config has no warm-up, and its command an override that the phase has replaced."""
    in_a_process(_command_in, version_2, "phased.yaml", PHASED)
    assert column(version_2 / "phased", "loss") == pytest.approx(PHASED_LOSSES, rel=1e-6)
    assert Store(version_2 / "phased").steps() == Store(version_2 / "mirror").steps() == [7, 6, 2]
    assert "optimizer" not in str(events(version_2 / "phased", "resume"))


def test_a_version_2_mirror_serves_its_own_run_only(version_2):
    shutil.rmtree(version_2 / "phased")
    config = version_2 / "mirror/config.yaml"
    with pytest.raises(megadeep.UserError, match="belongs to another run"):
        in_a_process(_command_in, version_2, "phased.yaml", [*PHASED, "run.dir=second"])
    config.write_text(config.read_text().replace("/tmp/megadeep-v2", str(version_2)))
    in_a_process(_command_in, version_2, "phased.yaml", PHASED)
    assert column(version_2 / "phased", "loss") == pytest.approx(PHASED_LOSSES, rel=1e-6)


def test_a_version_2_grown_folder_names_its_weights_and_keeps_them(version_2):
    wanted = megadeep.load(version_2 / "grown").named_weights()
    in_a_process(
        _command_in, version_2, "grown/config.yaml", ["data.train=squares", "run.dir=new", "train.steps=0"]
    )
    assert_same_bits(megadeep.load(version_2 / "new").named_weights(), wanted)
    in_a_process(_command_in, version_2, "grown/config.yaml", ["data.train=squares", "train.stop_after=6"])
    assert column(version_2 / "grown", "loss") == pytest.approx(GROWN_LOSSES, rel=1e-6)
    assert Store(version_2 / "grown").steps() == [6, 5, 3]


@pytest.mark.parametrize("is_lost", [False, True], ids=["from its folder", "from its mirror"])
def test_a_version_3_run_goes_on_with_the_override_that_it_was_resumed_with(tmp_path, is_lost):
    shutil.copytree(VERSION_3, tmp_path, dirs_exist_ok=True)
    for file in VERSION_1.glob("squares.*"):
        shutil.copy(file, tmp_path)
    if is_lost:
        shutil.rmtree(tmp_path / "phased")
    in_a_process(_command_in, tmp_path, "phased.yaml", PHASED)
    assert column(tmp_path / "phased", "loss") == pytest.approx(LOSSES_3, rel=1e-6)
    assert Store(tmp_path / "mirror").steps() == [7, 2]


def test_a_version_3_run_goes_on_with_its_streams_and_its_hops(tmp_path):
    folder = shutil.copytree(VERSION_3 / "streams", tmp_path / "streams")
    in_a_process(_resume, folder / "config.yaml", [])
    assert column(folder, "loss")[3:] == pytest.approx(STREAMS_LOSSES, rel=1e-5)


def test_a_version_3_mixture_goes_on_with_the_experts_of_its_two_expert_ranks(tmp_path):
    folder = shutil.copytree(VERSION_3 / "experts", tmp_path / "experts")
    in_a_process(_resume, folder / "config.yaml", ["parallel.data=1", "parallel.expert=1"])
    assert column(folder, "loss")[3:] == pytest.approx(EXPERTS_LOSSES, rel=1e-5)


def test_a_version_3_checkpoint_has_the_default_of_a_key_that_came_later():
    folder = candidates(VERSION_3 / "phased")[0]
    assert "attention" not in json.loads((folder / "manifest.json").read_text())["config"]["run"]
    assert Checkpoint(folder).manifest.config["run"]["attention"] == "auto"


def test_a_setting_that_an_old_checkpoint_lacks_is_logged_when_it_changes(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "v1")
    in_a_process(
        _resume, folder / "deep/config.yaml", [f"data.train={folder / 'squares'}", "optimizer.base_hidden=2"]
    )
    assert events(folder / "deep", "resume")[0]["changes"]["optimizer.base_hidden"] == {"from": None, "to": 2}


@pytest.mark.parametrize(("name", "key", "value"), [("run", "step", 3), ("squares", "documents", 60)])
def test_version_1_files_verify(capsys, name, key, value):
    status, out, _ = call(capsys, "inspect", VERSION_1 / name, "--verify", "--json")
    assert (status, json.loads(out)[key]) == (0, value)


def test_a_version_2_dataset_keeps_its_examples_and_their_template():
    data = opened(VERSION_2 / "examples", seq_len=32, valid=0)
    assert examples_in(data) == ["2+2=«4<|end|>»", "<user>a<|end|><assistant>«b<|end|>»"]
    assert data.tokenizer.chat.render([{"role": "user", "content": "a"}]) == "<user>a<|end|>"
