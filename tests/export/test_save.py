"""`megadeep.save`."""

import pytest
import torch
from torch import nn

import megadeep
from megadeep.errors import UserError
from tests.commands import call
from tests.runs import assert_same_bits, layout, train

SHORT = {"model.layers": 2, "train.steps": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), SHORT).folder


def test_a_changed_model_is_where_a_new_run_starts(folder, tmp_path, capsys):
    model = megadeep.load(folder).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)
    out = megadeep.save(model, tmp_path / "changed")
    assert call(capsys, "inspect", out, "--verify")[0] == 0
    expected = model.float().named_weights()
    assert_same_bits(megadeep.load(out).named_weights(), expected)
    first = train(tmp_path / "next", SHORT, layout(tensor=2), {"train.init_from": out}).first
    assert_same_bits({name: first[name] for name in expected}, expected)
    with pytest.raises(UserError, match="exists already"):
        megadeep.save(model, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add_module("adapter", nn.Linear(2, 2)), "adapter.weight has been added"),
        (lambda model: setattr(model.stage.head, "weight", nn.Parameter(torch.ones(3, 32))), "reshaped"),
        (lambda model: model.stage.parts["decoder"].layers.pop("1"), "has been removed"),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_refused(folder, tmp_path, change, message):
    change(model := megadeep.load(folder))
    with pytest.raises(ValueError, match=message):
        megadeep.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())
