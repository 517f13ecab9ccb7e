"""Users' layers in one process: their initial values, their maths, and what the trial says of them."""

import pytest
import torch
from pydantic import ValidationError

from megadeep.errors import UserError
from megadeep.model.transformer import Transformer
from tests.model import models
from tests.model.models import ARCHS, random_inputs, random_model, spec_of

HERE, GATED = "tests.model.own_classes:", "tests.model.own_classes:GatedAttention"


def tried(**settings):
    return models.tried(spec_of(**settings).config).warnings


def initial(seed, **settings):
    model = Transformer(spec_of(**settings))
    model.initialise(seed)
    return model.named_weights()


def test_initial_values_are_the_modules_own_by_seed_and_name_with_beta_on_the_rules_weights():
    settings, state = {"attention_class": GATED, "ffn_class": HERE + "Awkward"}, torch.get_rng_state()
    plain, scaled = initial(0, beta=1, layers=2, **settings), initial(0, beta=0.25, **settings)
    assert torch.equal(torch.get_rng_state(), state)
    for name, weight in plain.items():
        factor = torch.full_like(
            weight, 0.25 if name.endswith(("qkv.weight", "out.weight", "up.weight", "cube")) else 1
        )
        if name.endswith("qkv.weight"):
            factor[:48] = 1
        assert torch.equal(scaled[name], factor * weight), name
    cube = plain["decoder.layers.0.ffn.cube"]
    assert cube.shape == (2 * 24 * 24,) and 0.099 < cube.abs().max() <= 0.1
    assert not torch.equal(cube, plain["decoder.layers.1.ffn.cube"])
    assert not torch.equal(cube, initial(1, **settings)["decoder.layers.0.ffn.cube"])


@pytest.mark.parametrize("arch", ARCHS)
def test_a_class_that_repeats_the_built_in_attention_gives_the_same_logits(arch):
    settings = {"arch": arch, "attend_across_documents": arch == "encoder-decoder"}
    built_in, own = random_model(**settings), Transformer(spec_of(attention_class=GATED, **settings))
    theirs = built_in.named_weights()
    for name, weight in own.named_weights().items():
        if ".attn.qkv." in name:
            weight.copy_(torch.cat([theirs[name.replace("qkv", part)] for part in "qkv"]))
        elif not name.endswith("gates"):
            weight.copy_(theirs[name])
    torch.testing.assert_close(own(*random_inputs(arch)), built_in(*random_inputs(arch)))


def test_an_evaluation_gives_each_module_its_mode_back():
    stage = Transformer(spec_of(ffn_class=HERE + "Plain")).stage
    module = stage.blocks()["decoder", 0].ffn.sublayer.module
    module[1].eval()
    with stage.evaluating():
        assert [part.training for part in module] == [False, False, False]
    assert [part.training for part in module] == [True, False, True]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.module:Class", "cannot be imported"),
        (HERE + "Absent", "cannot be imported"),
        ("builtins:print", "not a subclass"),
        ("torch.nn:Linear", "one argument"),
        (HERE + "Lazy", "makes late.weight lazily"),
        (HERE + "Double", "must be float32"),
        (HERE + "Shared", "shares common between"),
        (HERE + "Unseeded", "gives w other values"),
        (HERE + "Hidden", "not among its own"),
        (HERE + "Late", "has w, which would not be saved"),
        (HERE + "Running", "changes norm.running_mean"),
        (HERE + "Counting", "changes calls"),
        (HERE + "Dropping", "draws random numbers"),
        (HERE + "Fickle", "another result each time"),
        (HERE + "Mixing", "mixes the sequences"),
        (HERE + "Overwriting", "changes its input"),
        (HERE + "Narrow", r"into \[2, 9, 23\]"),
        (HERE + "Paired", "into a tuple"),
    ],
)
def test_what_cannot_be_trained_on_every_layout_is_refused_by_name(name, message):
    with pytest.raises(UserError, match=f"model.ffn_class={name} .*{message}"):
        tried(ffn_class=name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ffn_class": HERE + "Unused"}, "may stay untrained: spare"),
        ({"attention_class": HERE + "Bare"}, "without β"),
        ({"attention_class": HERE + "Peeking"}, "see later ones"),
        ({"attention_class": HERE + "Peeking", "arch": "encoder"}, "sees padding"),
    ],
)
def test_what_is_doubtful_gets_one_warning(settings, message):
    (warning,) = tried(**settings)
    assert message in warning


@pytest.mark.parametrize("arch", ARCHS)
def test_the_examples_get_none(arch):
    assert tried(arch=arch, attention_class=GATED, ffn_class="tests.model.own_classes:ConvFeedForward") == []


def test_document_masks_need_an_attention_that_takes_them():
    with pytest.raises(UserError, match="must take attn_mask"):
        tried(attention_class=HERE + "Plain", attend_across_documents=False)


@pytest.mark.parametrize("name", ["Class", "module.Class", "a b:C", ":C", "1a:C", "a:C\n", ""])
def test_a_malformed_name_is_refused_by_the_config(name):
    with pytest.raises(ValidationError, match=r"package\.module:Class"):
        spec_of(ffn_class=name)
