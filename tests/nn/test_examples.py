import gzip
import runpy
import struct
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def write_idx(path, values):
    header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.to(torch.uint8).numpy().tobytes()))


@pytest.fixture
def data(tmp_path):
    """Noisy images whose label is the height of a bright bar."""
    torch.manual_seed(0)
    for split, count in (("train", 60), ("t10k", 12)):
        labels, images = torch.arange(count) % 3, torch.randint(30, (count, 28, 28))
        for image, label in zip(images, labels, strict=True):
            image[4 * label : 4 * label + 4] = 255
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)
    return tmp_path


@pytest.fixture
def run(monkeypatch, capsys, data):
    def run(script, options=""):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr("sys.argv", [script, "--data", str(data), *options.split()])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("rule", ["deepnorm", "deepnorm-skip", "post-ln", "pre-ln"])
@pytest.mark.slow
def test_vision_learns_the_bars(run, rule):
    output = run("vision.py", f"--rule {rule} --layers 2 --steps 20 --batch 12 --lr 0.01")
    assert f"{rule}: test accuracy 100.00%" in output


@pytest.mark.slow
def test_captioner_spells_the_names(run):
    output = run("captioner.py", "--layers 1 --steps 100 --batch 12 --lr 0.02")
    assert "wrote 'T-shirt/top' for 'T-shirt/top'" in output
    assert "test accuracy 100.00%" in output


def test_missing_data_says_what_to_install(run, data):
    (data / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(SystemExit, match=r"^.*t10k-labels.* `apt-get install dataset-fashion-mnist`.*$"):
        run("vision.py")


def test_damaged_data_is_named(run, data):
    path = data / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SystemExit, match=r"train-images.* is not a readable gzipped idx file"):
        run("vision.py")
