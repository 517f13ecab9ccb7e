"""The commands that open a checkpoint with several streams, and `grow --streams`."""

import json

import pytest
import torch

import megadeep
from megadeep.errors import UserError
from tests.commands import call
from tests.convert.test_grow import grow, newest
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import ENCODER, PAIRS
from tests.inference.test_layer_use import SEQUENCES, assert_as_expected
from tests.runs import events, layout, train

pytestmark = pytest.mark.slow
SOURCE = {"model.layers": 2, "train.steps": 6, "train.stop_after": 3, "train.micro_batch": 6}
SOURCE |= {"optimizer.lr": 1e-2, "model.encoder_layers": 0}
UNTIED = {"model.tie_embeddings": False, "model.embed_norm": True, "optimizer.name": "muon"}
TOKENS = torch.randint(256, (2, 3, 16), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, "--streams 4"),
        (UNTIED | {"model.streams": 2, "model.layers": 3}, "--streams 6"),
        (PAIRS | {"model.residual": "pre-ln"}, "--streams 3 --encoder-layers 9"),
        (PAIRS | {"model.streams": 2}, "--streams 4 --layers 5"),
        (ENCODER | {"model.streams": 3}, "--layers 5"),
        ({"model.ffn_class": "tests.model.own_classes:Experts"}, "--streams 2 --trust-code"),
    ],
    ids=["tied", "untied", "pairs under pre-ln", "pairs, deeper too", "only deeper", "own layer"],
)
def test_growing_keeps_the_function(tmp_path, capsys, settings, options):
    run = train(tmp_path / "old", SOURCE, settings)
    assert "changed by at most" in grow(capsys, run.folder, tmp_path / "new", *options.split())
    old, new = (megadeep.load(tmp_path / name, trust_code=True) for name in ("old", "new"))
    inputs = TOKENS[: len(old.spec.config.stacks)]
    torch.testing.assert_close(new(*inputs), old(*inputs), rtol=0, atol=1e-4)
    assert new.spec.config != old.spec.config


def test_the_copies_part_ways_and_train_alike_on_a_split_layout(tmp_path, capsys):
    run = train(tmp_path / "old", SOURCE, UNTIED)
    for name in ("one", "split"):
        assert "1 -> 4" in grow(capsys, run.folder, tmp_path / name, "--streams", 4)
    assert events(tmp_path / "one", "grow")[0]["streams"] == {"from": 1, "to": 4}
    moments = newest(tmp_path / "one").whole_tensor("head.weight", "exp_avg_sq")
    assert torch.equal(moments, run.last["head.weight.exp_avg_sq"].repeat(1, 4))
    grown = SOURCE | UNTIED | {"model.streams": 4, "train.stop_after": None}
    single = train(tmp_path / "one", grown)
    assert_same_run(train(tmp_path / "split", grown, layout(pipeline=2, data=2)), single)
    tables = single.last["embed.tokens.weight"].chunk(4, dim=1)
    assert all((tables[a] - tables[b]).abs().max() > 1e-4 for a in range(4) for b in range(a))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("streams"), SOURCE, {"model.streams": 2}).folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "say what to grow"),
        (["--streams", 1], "--streams 1 is below the checkpoint's 2"),
        (["--streams", 2], "adds nothing"),
        (["--streams", 3], "no multiple of the checkpoint's 2"),
        (["--streams", 6], "more than the model's 4 sublayers"),
        (["--streams", 100], "model.streams"),
    ],
)
def test_grow_refuses_what_it_cannot_make(trained, tmp_path, capsys, options, message):
    status, _, errors = call(capsys, "grow", trained, tmp_path / "new", *options)
    assert status == 2 and message in errors
    assert not (tmp_path / "new").exists()


def test_no_stock_class_takes_it(trained, tmp_path, capsys):
    status, _, errors = call(capsys, "export", trained, tmp_path / "hf", "--format", "hf")
    assert status == 2 and "model.streams=2" in errors and "--custom-code" in errors


def test_plan_counts_its_parameters(trained, capsys):
    _, output, _ = call(capsys, "plan", trained / "config.yaml", "--json")
    assert json.loads(output)["parameters"] == newest(trained).manifest.parameters


def test_eval_finds_what_each_layer_adds(trained, capsys):
    status, output, errors = call(
        capsys, "eval", trained, "--layers", "--json", f"data.valid_samples={SEQUENCES}"
    )
    assert status == 0, errors
    assert_as_expected(json.loads(output)["layers"], trained, 1e-4)


def test_inspect_and_a_refused_start_name_the_streams(trained, tmp_path, capsys):
    assert "4 heads, 2 streams" in call(capsys, "inspect", trained)[1]
    with pytest.raises(UserError, match=r"model.streams cannot change.*megadeep grow"):
        train(tmp_path, SOURCE, {"model.streams": 4, "train.init_from": trained})
