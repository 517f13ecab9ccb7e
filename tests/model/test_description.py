"""The description against the modules that are built from it, and against users' classes that equal those."""

import itertools
import math
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megadeep.config.layout import AXES, Layout
from megadeep.config.optimizer import OptimizerConfig
from megadeep.model.cuts import model_flops, plan_stages
from megadeep.model.spec import VocabularySpec
from megadeep.model.transformer import Transformer
from megadeep.optim.scaling import Scaling
from megadeep.rules import RULES
from tests.model.models import ARCHS, random_inputs, random_model, spec_of

HERE = "tests.model.own_classes:"
RECOMMENDED = {"activation": "swiglu", "ffn_hidden": 40, "beta_placement": "output"}


def initial(**settings):
    model = Transformer(spec_of(**settings))
    model.initialise(0)
    return model.named_weights()


def multipliers(settings, **optimizer):
    spec = spec_of(**settings)
    scaling = Scaling.new(spec, OptimizerConfig(lr=1, base_hidden=6, **optimizer))
    return {tensor.name: scaling.of(tensor) for tensor in spec.tensors()}


@pytest.mark.parametrize("seed", range(12))
def test_it_lists_the_tensors_that_the_modules_hold_and_the_flops_that_torch_counts(seed):
    pick = random.Random(seed).choice
    settings = {"arch": pick(ARCHS), "residual": pick(list(RULES)), "kv_heads": pick([2, 4])}
    settings |= {key: pick([True, False]) for key in ("bias", "qk_norm", "embed_norm", "tie_embeddings")}
    model = random_model(activation=pick(["gelu", "swiglu"]), head_dim=pick([None, 10]), **settings)
    spec = model.spec
    assert {t.name: t.shape for t in spec.tensors()} == {n: w.shape for n, w in model.named_weights().items()}
    with FlopCounterMode(display=False) as counter:
        model(*[random_inputs("decoder")[0]] * len(spec.config.stacks))
    products = sum(n for op, n in counter.get_flop_counts()["Global"].items() if op.__name__.endswith("mm"))
    layers = [(len(numbers), layer.flops) for d in spec.config.stacks for numbers, layer in spec.layers(d)]
    described = sum(count * (flops.per_token + flops.per_source_token) for count, flops in layers)
    assert products == 3 * 9 * (described + 2 * 64 * 24)  # The head's 37 rows are padded.


def test_a_traced_class_costs_what_its_built_in_equal_does():
    own = spec_of(attention_class=HERE + "GatedAttention", ffn_class=HERE + "SwiGlu", **RECOMMENDED)
    assert model_flops(own) == model_flops(spec_of(**RECOMMENDED))


def test_a_mixtures_flops_are_those_of_its_active_expert_and_its_arrays_have_roles():
    trace = spec_of(ffn_class=HERE + "Experts", options={"experts": 5}).traces.branches["ffn"]
    assert (trace.flops, trace.losses) == (2 * 24 * 5 + 4 * 24 * 20, ("balance",))
    assert {each.path: (each.shape[0], each.kind, each.role) for each in trace.tensors} == {
        "a": (5, "array", "up"),
        "b": (5, "array", "down"),
        "router.weight": (5, "matrix", "own"),
    }


def test_the_cuts_follow_a_classs_own_cost():
    def first_stage(**settings):
        return len(*plan_stages(spec_of(layers=8, ffn_hidden=1, **settings), 2)[0].layers.values())

    vocabulary = VocabularySpec(600)
    assert first_stage(vocabulary=vocabulary) == 7  # A layer has 5,136 FLOPs, and the head 28,800.
    assert first_stage(vocabulary=vocabulary, ffn_class=HERE + "Awkward") == 6


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_traced_feed_forward_gets_the_built_in_ones_multipliers(optimizer):
    own = multipliers(RECOMMENDED | {"ffn_class": HERE + "SwiGlu"}, name=optimizer)
    renamed = {name.replace("first", "up").replace("last", "down"): each for name, each in own.items()}
    assert renamed == multipliers(RECOMMENDED, name=optimizer)


def test_beta_on_the_output_reaches_a_traced_feed_forward():
    settings = RECOMMENDED | {"ffn_class": HERE + "SwiGlu"}
    plain, scaled = initial(beta=1, **settings), initial(beta=0.5, **settings)
    for name in (name for name in plain if ".ffn." in name):
        assert torch.equal(scaled[name], plain[name] * (0.25 if name.endswith("last.weight") else 1)), name


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_weight_of_three_dimensions_gets_a_matrixs_multipliers_for_adamw(optimizer):
    settings = {"layers": 64, "ffn_class": HERE + "ConvFeedForward"}
    found = multipliers(settings, name=optimizer)["decoder.layers.1.ffn.up.weight"]
    matrix = multipliers({"layers": 64})["decoder.layers.1.ffn.up.weight"]
    # Beside Muon, all that AdamW trains may move 8 times as far, up to the full rate.
    lr = min(1 / 4, 8 * matrix.lr) if optimizer == "muon" else matrix.lr
    assert found == pytest.approx((lr, matrix.eps, 1 / lr))


def test_init_std_gives_megatrons_deviations():
    from megatron.core.transformer import TransformerConfig

    theirs = TransformerConfig(num_layers=5, hidden_size=128, num_attention_heads=4, init_method_std=0.03)
    for name, weight in initial(
        layers=5, hidden=128, init_std=0.03, tie_embeddings=False, seq_len=99
    ).items():
        if weight.dim() == 2:
            is_output = name.endswith(("out.weight", "down.weight"))
            method = theirs.output_layer_init_method if is_output else theirs.init_method
            assert weight.std() == pytest.approx(method.keywords["std"], rel=0.04), name


@pytest.mark.parametrize("seed", range(10))
def test_a_layouts_groups_are_those_of_an_array_of_ranks(seed):
    generator = random.Random(seed)
    layout = Layout(**{axis: generator.randint(1, 3) for axis in AXES})
    ranks = torch.arange(layout.ranks).view([layout.size(axis) for axis in AXES])
    for count in range(len(AXES) + 1):
        for axes in itertools.combinations(AXES, count):
            inner = [AXES.index(axis) for axis in axes]
            order = [place for place in range(len(AXES)) if place not in inner] + inner
            groups = ranks.permute(order).reshape(-1, math.prod(ranks.shape[n] for n in inner)).tolist()
            assert layout.groups(*axes[::-1]) == groups
            for group in groups:
                assert [layout.index(rank, *axes[::-1]) for rank in group] == list(range(len(group)))
                assert layout.members(group[-1], *axes) == group
