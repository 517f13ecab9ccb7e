"""Users' layers in whole runs, and in the commands that open their checkpoints."""

import importlib
import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import megadeep
from megadeep.errors import UserError
from tests.commands import call
from tests.engine.comparison import assert_same_run
from tests.runs import ALL_MEMORY_OPTIONS, assert_same_bits, layout, lines, train

OWN = {
    "model.attention_class": "tests.model.own_classes:GatedAttention",
    "model.ffn_class": "tests.model.own_classes:Awkward",
    "model.layers": 4,
    "train.steps": 4,
    "train.micro_batch": 6,
    "optimizer.weight_decay": 0.5,
}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), OWN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "options"),
    [("fp32", {}), ("fp32", ALL_MEMORY_OPTIONS), ("bf16", ALL_MEMORY_OPTIONS)],
    ids=["plain", "all", "bf16"],
)
def test_a_split_run_that_resumes_on_another_layout_matches_one_process(tmp_path, single, precision, options):
    settings = OWN | {"train.precision": precision}
    begun = train(tmp_path / "split", settings, layout(2, 2), options, {"train.stop_after": 2})
    assert_same_bits(train(tmp_path / "split", settings, layout(data=2)).first, begun.last)
    whole = single if precision == "fp32" else train(tmp_path / "one", settings)
    assert_same_run(begun, whole, precision)


def test_every_parameter_is_trained_and_saved_but_the_frozen_one(single):
    model = megadeep.load(single.folder, trust_code=True)
    assert_same_bits(model.named_weights(), single.parameters)
    assert sum(map(torch.numel, model.stage.blocks()["decoder", 0].parameters())) == sum(
        weight.numel() for name, weight in single.parameters.items() if ".layers.0." in name
    )
    unchanged = [
        name for name, weight in single.parameters.items() if torch.equal(weight, single.first[name])
    ]
    assert unchanged == [f"decoder.layers.{layer}.ffn.frozen" for layer in range(4)]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda module: setattr(module.up, "bias", None), r"up.bias was of shape \[\d+\], and is now absent"),
        (lambda module: setattr(module, "more", torch.nn.Parameter(torch.ones(3))), "more was absent"),
    ],
    ids=["lost", "gained"],
)
def test_a_class_that_has_changed_is_named_and_the_checkpoint_is_not_called_damaged(
    single, monkeypatch, edit, message
):
    cls = importlib.import_module("tests.model.own_classes").Awkward
    build = cls.__init__
    monkeypatch.setattr(cls, "__init__", lambda self, config: (build(self, config), edit(self))[0])
    with pytest.raises(UserError, match=f"has changed since .*{message}"):
        megadeep.load(single.folder, trust_code=True)


def test_nothing_is_imported_without_trust(single, tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "tests.model.own_classes", raising=False)
    for words in (["eval"], ["generate"], ["export", tmp_path / "out"]):
        status, _, err = call(capsys, words[0], single.folder, *words[1:])
        assert (status, "--trust-code" in err, OWN["model.ffn_class"] in err) == (2, True, True)
    with pytest.raises(UserError, match="trust_code=True"):
        megadeep.load(single.folder)
    assert call(capsys, "inspect", single.folder)[0] == 0
    status, _, err = call(capsys, "export", single.folder, tmp_path, "--format=hf")
    assert (status, f"model.ffn_class={OWN['model.ffn_class']}" in err) == (2, True)
    assert "tests.model.own_classes" not in sys.modules


def test_with_trust_it_is_evaluated_continued_and_exported(single, tmp_path, capsys):
    result = json.loads(call(capsys, "eval", single.folder, "--trust-code", "--json")[1])
    assert result["loss"] == pytest.approx(lines(single.folder / "metrics.jsonl")[-1]["valid_loss"], rel=1e-6)

    words = ["--trust-code", "--json", "--prompt=ab", "--temperature=0", "--max-new-tokens=4"]
    model, ids = megadeep.load(single.folder, trust_code=True), [*b"ab"]
    for token in json.loads(call(capsys, "generate", single.folder, *words)[1])["ids"]:
        assert token == model(torch.tensor([ids]))[0, -1].argmax()
        ids.append(token)

    assert call(capsys, "export", single.folder, tmp_path / "out", "--trust-code")[0] == 0
    exported, module = load_file(tmp_path / "out/model.safetensors"), model.stage.blocks()["decoder", 3].ffn
    for name in ("cube", "scale"):
        assert torch.equal(exported[f"decoder.layers.3.ffn.{name}"], getattr(module.sublayer.module, name))
