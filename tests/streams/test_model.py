"""`model.streams` in one process: its equations, its initial values and its learning rates."""

import pytest
import torch

from megadeep import load_config
from megadeep.errors import UserError
from tests.model.models import ARCHS, random_inputs, random_model, spec_of
from tests.model.test_description import initial, multipliers
from tests.model.test_equations import assert_matches_its_equations

RULES = ["deepnorm", "pre-ln"]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "options",
    [{"streams": 3}, {"streams": 4, "norm": "rmsnorm", "tie_embeddings": False, "positions": "rope"}],
    ids=["published", "modern"],
)
def test_it_matches_its_equations(arch, rule, options):
    assert_matches_its_equations(arch=arch, residual=rule, **options)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("rule", RULES)
def test_the_unsplit_model_follows_a_cast_to_bf16(arch, rule):
    model, inputs = random_model(arch=arch, residual=rule, streams=2), random_inputs(arch)
    want = model(*inputs)
    assert (model.bfloat16()(*inputs) - want).norm() < 0.03 * want.norm()


def test_the_sublayers_read_the_streams_in_turn_and_write_to_all():
    weights = initial(arch="encoder-decoder", streams=4)
    for stack, sublayers in (("encoder", 4), ("decoder", 9)):
        reads = [each for name, each in weights.items() if name.startswith(stack) and "_read" in name]
        assert torch.equal(torch.stack(reads), torch.eye(4).repeat(3, 1)[:sublayers])
    assert all(each.tolist() == [1] * 4 for name, each in weights.items() if "_write" in name)


def test_a_layers_matrices_start_as_they_do_with_one_stream():
    one, four = initial(), initial(streams=4)
    matrices = [name for name, each in one.items() if ".layers." in name and each.dim() == 2]
    assert matrices and all(torch.equal(one[name], four[name]) for name in matrices)
    assert four["embed.tokens.weight"].shape == (37, 4 * 24)


@pytest.mark.parametrize(
    ("rule", "optimizer", "layers", "rate"),
    [
        ("deepnorm", "adamw", 128, 2 * 256**-0.25),
        ("deepnorm", "muon", 128, 1),
        ("pre-ln", "adamw", 128, 256**-0.5),
        ("pre-ln", "muon", 128, 8 * 256**-0.5),
    ],
)
def test_the_shares_and_the_tables_get_their_own_rates_and_the_rest_keeps_its_own(
    rule, optimizer, layers, rate
):
    settings = {"residual": rule, "layers": layers, "tie_embeddings": False, "embed_norm": True}
    one, four = (multipliers(settings | {"streams": count}, name=optimizer) for count in (1, 4))
    for name in four.keys() - one.keys():
        assert four[name].lr == pytest.approx(rate), name
    ratios = {name: four[name].lr / each.lr for name, each in one.items() if four[name] != each}
    tables = {"embed.tokens.weight": 1 / 2, "decoder.positions.weight": 1 / 2, "head.weight": 1 / 4}
    assert ratios == pytest.approx(tables)


def test_one_stream_is_the_model_without_the_key():
    assert list(spec_of(streams=1).tensors()) == list(spec_of().tensors())
    assert not [tensor for tensor in spec_of().tensors() if tensor.role in ("read", "write")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.residual=keel", "model.streams=2 needs model.residual=deepnorm or pre-ln, not keel"),
        ("model.residual=tests.model.own_rules:Streams", "model.streams=2 needs"),
        ("model.streams=0", "model.streams"),
        ("model.streams=65", "model.streams.*64"),
    ],
)
def test_what_cannot_have_streams_is_refused_by_name(override, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", ["model.streams=2", override])
