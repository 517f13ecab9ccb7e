"""What a save writes, keeps, and leaves behind when it fails."""

import json
import resource
import signal

import pytest
import torch
from safetensors.torch import load_file

from megadeep.checkpoint import host_memory
from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import RunError
from tests.runs import FEW_PASSES, assert_same_bits, events, layout, train


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_the_safetensors_library_reads_each_element_once_as_the_format_page_says(tmp_path):
    run = train(tmp_path, layout(2, 2, 2), FEW_PASSES, {"train.steps": 2})
    folder = tmp_path / "checkpoints/step-00000002"
    manifest = json.loads((folder / "manifest.json").read_text())
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    found = {}
    for name, tensor in manifest["tensors"].items():
        for key in (name, f"{name}.exp_avg", f"{name}.exp_avg_sq"):
            flat = torch.cat([files[file][key].flatten() for file, *_ in tensor["pieces"]])
            by_columns = tensor["order"] == "columns"
            found[key] = flat.view(tensor["shape"][::-1]).T if by_columns else flat.view(tensor["shape"])
    assert_same_bits(found, run.last)
    assert len(files) == 8
    stored = sum(piece.numel() for file in files.values() for piece in file.values())
    assert stored == 3 * events(tmp_path, "start")[0]["parameters"] == sum(t.numel() for t in found.values())
    assert (manifest["version"], manifest["step"], manifest["samples"]) == (3, 2, 24)


def test_a_reader_takes_only_the_blocks_it_needs(tmp_path):
    run = train(tmp_path, {"train.steps": 0, "model.hidden": 256, "model.layers": 2})
    checkpoint = Checkpoint(tmp_path / "checkpoints/step-00000000")
    name = "decoder.layers.1.ffn.down.weight"  # 1 MiB of 20, stored by columns
    assert torch.equal(checkpoint.whole_tensor(name), run.last[name])
    assert checkpoint.bytes_read == 2 << 20


def test_old_checkpoints_are_pruned_and_leftovers_removed(tmp_path):
    (tmp_path / "checkpoints/.incomplete-00000007-deadbeef").mkdir(parents=True)
    (tmp_path / "checkpoints/notes.txt").write_text("mine")
    train(tmp_path, {"checkpoint.every": 3, "checkpoint.keep": 2, "checkpoint.keep_every": 4})
    assert [event["step"] for event in events(tmp_path, "save")] == [3, 4, 6, 8, 9, 10]
    assert names(tmp_path) == ["notes.txt", *(f"step-{step:08d}" for step in (4, 8, 9, 10))]


def test_the_clock_saves_and_stops_all_ranks_at_one_step(tmp_path):
    train(tmp_path / "saves", layout(data=2), {"checkpoint.every_minutes": 1e-9, "train.steps": 3})
    assert [event["step"] for event in events(tmp_path / "saves", "save")] == [1, 2, 3]
    train(tmp_path / "stops", layout(data=2), {"train.stop_minutes": 0.01, "train.steps": 10**9})
    (stop,) = events(tmp_path / "stops", "stop")
    assert stop["reason"] == "train.stop_minutes"
    assert names(tmp_path / "stops") == [f"step-{stop['step']:08d}"]


def _starve_rank_one(job):
    if job.world.rank == 1:
        host_memory.available_bytes = lambda: 1000


def test_a_save_streams_where_the_copy_would_not_fit(tmp_path):
    settings = layout(pipeline=2) | {"checkpoint.every": 1, "train.steps": 2}
    train(tmp_path / "roomy", settings)
    train(tmp_path / "tight", settings, before=_starve_rank_one)
    assert [events(tmp_path / run, "save")[0]["mode"] for run in ("roomy", "tight")] == [
        "background",
        "stream",
    ]
    roomy, tight = (
        tmp_path / run / "checkpoints/step-00000001/rank-00001.safetensors" for run in ("roomy", "tight")
    )
    assert roomy.read_bytes() == tight.read_bytes()


def test_a_cgroup_limit_above_the_process_counts(tmp_path):
    (tmp_path / "cgroup").write_text("3:cpu:/x\n0::/job/step\n")
    for group, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        for name, text in (("max", limit), ("current", "700"), ("stat", "anon 500\ninactive_file 200\n")):
            (tmp_path / group / f"memory.{name}").write_text(text)
    assert list(host_memory.cgroup_room(tmp_path / "cgroup", tmp_path)) == [500]


def _fill_the_disk_of_rank_one(job):
    if job.world.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.parametrize("mode", ["background", "stream"])
def test_a_failed_save_is_named_and_spares_the_earlier_ones(tmp_path, mode):
    settings = layout(pipeline=2) | {"checkpoint.every": 2, "checkpoint.keep": 1, "checkpoint.mode": mode}
    train(tmp_path, settings, {"train.stop_after": 1})
    with pytest.raises(RunError, match=r"step 2 was not saved: .*rank-00001.safetensors: File too large"):
        train(tmp_path, settings, before=_fill_the_disk_of_rank_one)
    assert names(tmp_path) == ["step-00000001"]
    assert train(tmp_path, settings).column("step") == list(range(1, 11))
