import pytest
import torch

import megadeep
from megadeep import load_config
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from megadeep.convert import run_folder
from tests.commands import call
from tests.gpu.support import GPU
from tests.runs import column, layout, train

SHAPE = {"model.layers": 2, "optimizer.name": "muon", "train.steps": 4, "checkpoint.every": 1}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Of steps 1 to 3, from two layouts."""
    folder = tmp_path_factory.mktemp("run")
    train(folder, SHAPE, layout(2, 1), {"train.stop_after": 2})
    train(folder, SHAPE, layout(1, 2), {"train.stop_after": 3})
    return [Store(folder).path(step) for step in (1, 3, 2)]


@pytest.mark.parametrize("elements", [1 << 24, 1000])
def test_the_weights_are_the_mean_and_the_rest_is_the_latests(
    capsys, tmp_path, monkeypatch, checkpoints, elements
):
    monkeypatch.setattr(run_folder, "ELEMENTS_PER_FILE", elements)
    assert call(capsys, "average", *checkpoints, "--out", tmp_path / "mean")[0] == 0
    each = [megadeep.load(path).named_weights() for path in checkpoints]
    mean = {name: torch.stack([own[name] for own in each]).double().mean(dim=0).float() for name in each[0]}
    torch.testing.assert_close(megadeep.load(tmp_path / "mean").named_weights(), mean, rtol=0, atol=0)
    found, latest = Checkpoint(Store(tmp_path / "mean").path(3)), Checkpoint(checkpoints[1])
    for name, record in latest.manifest.tensors.items():
        assert torch.equal(*(side.whole_tensor(name, record.kinds[-1]) for side in (found, latest)))
    assert max(file.size for file in found.manifest.files.values()) < 13 * elements + 4000


def test_the_result_trains_on(capsys, tmp_path, checkpoints):
    call(capsys, "average", *checkpoints, "--out", tmp_path / "mean")
    assert load_config(tmp_path / "mean/config.yaml").run.dir == str(tmp_path / "mean")
    train(tmp_path / "mean", SHAPE, GPU, layout(data=2))
    assert (column(tmp_path / "mean", "step"), column(tmp_path / "mean", "first_sample")) == ([4], [36])


def test_what_cannot_be_averaged_is_refused_and_leaves_nothing(capsys, tmp_path, checkpoints):
    other = train(tmp_path / "other", SHAPE, {"model.activation": "relu", "train.steps": 1}).folder
    damaged = train(tmp_path / "damaged", SHAPE, {"train.steps": 2}).folder
    with open(Store(damaged).path(2) / "rank-00000.safetensors", "r+b") as file:
        file.write(b"damage")
    for second, message in (
        ([other], "model.activation is relu"),
        ([damaged], "damaged"),
        ([], "two or more"),
    ):
        status, _, err = call(capsys, "average", checkpoints[1], *second, "--out", tmp_path / "mean")
        assert (status, message in err) == (2, True), err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["damaged", "other"]
