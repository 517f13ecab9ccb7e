"""Rotary scaling as `transformers` computes it, and a learned table that grows."""

import json
import os
import subprocess
import sys

import pytest
import torch

import megadeep
from megadeep.config.model import RopeScaling
from megadeep.errors import UserError
from megadeep.ops.rotary import Rotation
from tests.export.support import transformers_environment
from tests.gpu.support import GPU
from tests.runs import layout, train

ORACLE = """
import json, sys, torch, transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
tables = []
for width, base, kind, factor, length in json.load(sys.stdin):
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": length}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    sizes = {"hidden_size": width, "num_attention_heads": 1, "max_position_embeddings": int(factor * length)}
    config = transformers.LlamaConfig(**sizes, rope_parameters=rope)
    turned = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(0, 200, 7)[None])
    tables.append([each[0, :, : width // 2].tolist() for each in turned])
print(json.dumps(tables))
"""


@pytest.mark.slow
def test_the_tables_are_those_of_transformers():
    sizes = [(128, 5e5, 8.0, 8192), (64, 1e4, 4.0, 2048), (16, 1e4, 2.0, 64), (8, 100.0, 3.0, 4)]
    cases = [
        (width, base, kind, *rest) for width, base, *rest in sizes for kind in ("linear", "yarn", "llama3")
    ]
    options = {"env": os.environ | transformers_environment(), "input": json.dumps(cases), "text": True}
    tables = json.loads(subprocess.check_output([sys.executable, "-c", ORACLE], **options))
    for (width, base, kind, factor, length), expected in zip(cases, tables, strict=True):
        scaling = RopeScaling(type=kind, factor=factor, original_length=length)
        found = torch.stack(Rotation.at(torch.arange(0, 200, 7), width, base, scaling))[:, :, 0]
        torch.testing.assert_close(found, torch.tensor(expected), atol=3e-5, rtol=0)  # Its angles are fp32.


def test_scaling_may_change_at_init_from_and_all_kernels_agree_on_it(tmp_path):
    rope = {"model.layers": 2, "model.positions": "rope", "train.steps": 2, "model.dropout": 0}
    train(tmp_path / "short", rope)
    longer = rope | {"train.init_from": tmp_path / "short", "data.seq_len": 32}
    scaled = longer | {"model.rope_scaling": {"type": "yarn", "factor": 8, "original_length": 16}}
    formula = train(tmp_path / "formula", scaled, {"run.kernels": "torch"})
    assert train(tmp_path / "plain", longer).column("loss") != pytest.approx(formula.column("loss"), rel=1e-6)
    split = train(tmp_path / "split", scaled, GPU, layout(2))
    torch.testing.assert_close(split.gradients, formula.gradients, rtol=1e-4, atol=1e-6)


def test_a_learned_table_is_extended_by_copies_at_init_from_only(tmp_path):
    shape = {"model.layers": 2, "train.steps": 2}
    short = train(tmp_path / "short", shape)
    with pytest.raises(UserError, match=r"resize the table with train\.init_from"):
        train(tmp_path / "short", shape, {"data.seq_len": 40, "train.steps": 3})
    longer = {"train.init_from": short.folder, "data.seq_len": 40, "train.steps": 0}
    train(tmp_path / "long", shape, longer, layout(data=3))
    before, after = (megadeep.load(tmp_path / name).named_weights() for name in ("short", "long"))
    before["decoder.positions.weight"] = before["decoder.positions.weight"].repeat(3, 1)[:40]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_training_on_shorter_sequences_keeps_the_context_on_any_layout(tmp_path, positions):
    shape = {"model.layers": 2, "model.positions": positions, "train.steps": 2, "optimizer.weight_decay": 0}
    long = train(tmp_path / "long", shape, {"data.seq_len": 40})
    one = train(tmp_path / "one", shape, {"train.init_from": long.folder})
    split = train(tmp_path / "split", shape, {"train.init_from": long.folder}, GPU, layout(1, 2, 2))
    torch.testing.assert_close(split.gradients, one.gradients, rtol=1e-4, atol=1e-6)
    assert (
        megadeep.load(train(split.folder, shape, {"train.steps": 3, "data.seq_len": 8}).folder).spec.context
        == 40
    )
    if positions == "learned":
        before, after = (each.last["decoder.positions.weight"] for each in (long, one))
        assert torch.equal(after[16:], before[16:]) and not torch.equal(after[:16], before[:16])
