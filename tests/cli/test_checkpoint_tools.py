"""`inspect`, `export` and `megadeep.load`."""

import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.data import open_data
from megadeep.export.tensors import export_safetensors
from tests.checkpoint.test_damage import flip
from tests.commands import call, run
from tests.runs import FEW_PASSES, assert_same_bits, layout, lines, small_config, train

SETTINGS = (
    layout(2, 2) | FEW_PASSES | {"train.steps": 4, "checkpoint.every": 2, "model.tie_embeddings": False}
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), SETTINGS)


@pytest.fixture
def damaged(tmp_path, trained):
    folder = shutil.copytree(trained.folder, tmp_path / "run")
    flip(folder / "checkpoints/step-00000004/rank-00002.safetensors")
    return folder


def test_inspect_describes_the_newest_checkpoint(capsys, trained):
    status, out, _ = call(capsys, "inspect", trained.folder, "--verify", "--json")
    summary = json.loads(out)
    assert (status, summary["step"], summary["tokens"], summary["verified"]) == (0, 4, 768, True)
    assert summary["parameters"] == sum(gradient.numel() for gradient in trained.gradients.values())
    assert summary["stacks"]["decoder"] == {"layers": 7, "alpha": 14**0.25, "beta": 56**-0.25}
    assert "tensor 2 × pipeline 2" in call(capsys, "inspect", trained.folder)[1]


def test_verify_fails_on_damage_and_changes_nothing(capsys, damaged):
    status, out, err = call(capsys, "inspect", damaged, "--verify", "--json")
    assert (status, out) == (2, "")
    assert "step-00000004/rank-00002.safetensors does not match its checksum" in err
    assert not list(damaged.glob("checkpoints/*.damaged"))


@pytest.mark.parametrize("command", [["inspect"], ["export", "out"]])
def test_a_path_that_is_no_checkpoint_is_named(capsys, tmp_path, command):
    for path in (tmp_path, tmp_path / "absent"):
        status, _, err = call(capsys, command[0], path, *command[1:])
        assert (status, err.count("\n"), str(path) in err) == (2, 1, True)


def test_export_writes_whole_tensors_under_their_documented_names(capsys, tmp_path, trained):
    out = tmp_path / "new/out"
    assert call(capsys, "export", trained.folder, out, "--format", "safetensors", "--optimizer")[0] == 0
    weights = load_file(out / "model.safetensors")
    assert_same_bits(weights | load_file(out / "optimizer.safetensors"), trained.last)
    parts = ["attn.q", "attn.k", "attn.v", "attn.out", "ffn.up", "ffn.down", "attn_norm", "ffn_norm"]
    layers = {
        f"decoder.layers.{i}.{part}.{kind}" for i in range(7) for part in parts for kind in ("weight", "bias")
    }
    assert weights.keys() == layers | {"embed.tokens.weight", "decoder.positions.weight", "head.weight"}
    assert weights["decoder.layers.6.ffn.down.weight"].shape == (32, 128)
    assert json.loads((out / "megadeep.json").read_text())["constants"]["decoder"]["alpha"] == 14**0.25

    status, _, err = call(capsys, "export", trained.folder, out)
    assert (status, "never overwrites" in err) == (2, True)
    assert (out / "optimizer.safetensors").exists()


def test_a_large_export_is_split_with_an_index(tmp_path, trained):
    export_safetensors(Checkpoint(trained.folder / "checkpoints/step-00000004"), tmp_path, False, 100_000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) == 5
    found = {name: load_file(tmp_path / file)[name] for name, file in index.items()}
    assert_same_bits(found, {name: trained.last[name] for name in trained.gradients})


def test_a_failed_export_leaves_nothing_and_a_run_falls_back_aloud(capsys, tmp_path, damaged):
    out = tmp_path / "exports/out"
    assert call(capsys, "export", damaged / "checkpoints/step-00000004", out, "--optimizer")[0] == 2
    assert not list(out.parent.iterdir())
    status, said, warned = call(capsys, "export", damaged, out)
    assert (status, "step-00000002" in said, "WARNING: damaged" in warned) == (0, True, True)
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        megadeep.load(damaged)


def test_a_loaded_model_gives_the_runs_validation_loss(trained):
    model, config = megadeep.load(trained.folder), small_config(trained.folder, SETTINGS)
    assert not model.training
    assert_same_bits(model.named_weights(), {name: trained.last[name] for name in trained.gradients})
    batch = open_data(config.data, config.run.seed, None).valid.batch(range(10))
    logits = model(torch.from_numpy(batch.inputs))
    assert (logits.shape, logits.dtype) == ((10, 16, 259), torch.float32)
    loss = F.cross_entropy(logits.mT, torch.from_numpy(batch.targets)).item()
    assert loss == pytest.approx(lines(trained.folder / "metrics.jsonl")[-1]["valid_loss"], rel=1e-5)


@pytest.mark.slow
def test_the_python_interface_needs_neither_deepspeed_nor_a_process_group(trained):
    program = f"""
import sys, megadeep
assert "torch" not in sys.modules
megadeep.load({str(trained.folder)!r}), megadeep.ops.backend("cpu"), megadeep.nn.DeepNormBlock(8, 1.0, 1.0)
assert "deepspeed" not in sys.modules and not sys.modules["torch"].distributed.is_initialized()
"""
    assert run(sys.executable, "-c", program) == (0, "", "")


def test_doctor_says_what_is_active_and_why(capsys):
    status, out, _ = call(capsys, "doctor", "--json")
    cpu = json.loads(out)["devices"][0]
    assert (status, cpu["kernels"], cpu["self_check"]) == (0, "native", "passed")
    assert "Apex" in cpu["optimizer"]
    assert json.loads(out)["build"]["vector_instructions"] in call(capsys, "doctor")[1]
