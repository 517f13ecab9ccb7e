"""Damage is found, not trained on."""

import json
import random
import shutil

import pytest

import megadeep
from megadeep.checkpoint.manifest import DamagedCheckpoint, encode
from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import UserError
from tests.runs import assert_same_bits, events, layout, train

SETTINGS = layout(pipeline=2) | {"checkpoint.every": 2, "train.steps": 4}
NEWEST, SHARD = "checkpoints/step-00000004", "rank-00001.safetensors"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), SETTINGS)


@pytest.fixture
def folder(tmp_path, whole):
    return shutil.copytree(whole.folder, tmp_path / "run")


def flip(path, place=-9, bit=0):
    content = bytearray(path.read_bytes())
    content[place] ^= 1 << bit
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def remove(path):
    path.unlink()


def change_the_data_position(path):
    path.write_text(path.read_text().replace('"samples":48', '"samples":49'))


@pytest.mark.parametrize(
    ("harm", "file", "problem"),
    [
        (flip, SHARD, "does not match its checksum"),
        (cut, SHARD, "has .* bytes instead of"),
        (remove, SHARD, "is missing"),
        (cut, "manifest.json", "is not valid JSON"),
        (remove, "manifest.json", "is missing"),
        (change_the_data_position, "manifest.json", "does not match its checksum"),
    ],
)
def test_a_resume_falls_back_and_sets_the_damaged_one_aside(folder, whole, harm, file, problem):
    harm(folder / NEWEST / file)
    kept = sorted(path.name for path in (folder / NEWEST).iterdir())
    with pytest.raises(DamagedCheckpoint, match=f"{file} {problem}"):
        Checkpoint(folder / NEWEST).verify()
    resumed = train(folder, SETTINGS)
    assert f"WARNING: damaged checkpoint: {folder / NEWEST / file}" in resumed.output
    assert events(folder, "resume")[0]["step"] == 2
    assert_same_bits(resumed.last, whole.last)
    assert resumed.column("loss") == whole.column("loss")
    assert sorted(path.name for path in (folder / f"{NEWEST}.damaged").iterdir()) == kept


def test_a_step_damaged_twice_keeps_both(folder):
    for _ in range(2):
        cut(folder / NEWEST / SHARD)
        train(folder, SETTINGS)
    assert len(list(folder.glob("checkpoints/*.damaged"))) == 2


def test_with_none_whole_the_run_refuses_to_start(folder, whole):
    for checkpoint in folder.glob("checkpoints/*"):
        flip(checkpoint / SHARD)
    with pytest.raises(UserError, match="none of the 2 checkpoints is intact"):
        train(folder, SETTINGS)
    for checkpoint in list(folder.glob("checkpoints/*")):
        checkpoint.rename(f"{checkpoint}.damaged")
    with pytest.raises(UserError, match="no intact checkpoint"):
        train(folder, SETTINGS)
    assert (folder / "metrics.jsonl").read_bytes() == (whole.folder / "metrics.jsonl").read_bytes()


def test_starting_again_without_a_checkpoint_is_said_aloud(folder, whole):
    shutil.rmtree(folder / "checkpoints")
    with open(folder / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 5, "lo')
    again = train(folder, SETTINGS)
    assert "WARNING: starting again from step 0" in again.output
    assert again.column("loss") == whole.column("loss")
    assert len((folder / "logs/discarded-metrics.jsonl").read_text().splitlines()) == 5


def test_checkpoints_on_a_disk_that_is_gone_do_not_restart_the_run(folder, whole):
    shutil.rmtree(folder / "checkpoints")
    (folder / "checkpoints").symlink_to(folder / "unmounted")
    with pytest.raises(UserError, match="is its disk mounted"):
        train(folder, SETTINGS)
    assert (folder / "metrics.jsonl").read_bytes() == (whole.folder / "metrics.jsonl").read_bytes()


def test_a_newer_format_is_refused_and_not_set_aside(folder):
    manifest = folder / NEWEST / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version":3', '"version":4'))
    with pytest.raises(UserError, match=r"format version 4.*upgrade"):
        train(folder, SETTINGS)
    assert manifest.exists()


def rewrite(checkpoint, old, new):
    """A manifest that lies, with a checksum that holds."""
    text = (checkpoint / "manifest.json").read_text()
    assert old in text
    content = json.loads(text.replace(old, new))
    del content["checksum"]
    (checkpoint / "manifest.json").write_bytes(encode(content))


@pytest.mark.parametrize("target", ["../step-00000002/" + SHARD, "/etc/hostname", "..", "a\\\\b"])
def test_a_manifest_cannot_point_outside_its_folder(folder, target):
    rewrite(folder / NEWEST, SHARD, target)
    with pytest.raises(DamagedCheckpoint, match="is not valid at 'files"):
        Checkpoint(folder / NEWEST)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"shape":[259,32]', '"shape":[259000000000,32]', "do not cover"),
        (",0,8288,", ",1,8288,", "gap or an overlap"),
        ('"embed.tokens.weight"', '"embed.other.weight"', "lacks embed.tokens.weight"),
        ('"hidden":32', '"hidden":32000000', "lacks"),
        ('"block_bytes":1048576', '"block_bytes":1024', "number of checksums"),
    ],
)
def test_a_manifest_that_does_not_add_up_is_named(folder, old, new, message):
    rewrite(folder / NEWEST, old, new)
    with pytest.raises(DamagedCheckpoint, match=message):
        megadeep.load(folder / NEWEST)


def test_any_flipped_bit_is_found(folder):
    pick = random.Random(0)
    for path in sorted((folder / NEWEST).iterdir()) * 40:
        place, bit = pick.randrange(path.stat().st_size), pick.randrange(8)
        flip(path, place, bit)
        with pytest.raises(UserError, match=path.name):
            Checkpoint(folder / NEWEST).verify()
        flip(path, place, bit)
    Checkpoint(folder / NEWEST).verify()
