import math
import random

import pytest
import torch

import megadeep
from megadeep import rng
from megadeep.description.tensors import TensorSpec
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import VocabularySpec
from megadeep.model.stage import Stage
from megadeep.model.transformer import Transformer
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import Shard, slots_of
from tests.model.models import spec_of
from tests.model.reference import constants


@pytest.mark.parametrize(
    ("arguments", "golden"),
    [
        ({"arch": "decoder", "layers": 100}, {"decoder": (3.760603, 0.188030)}),
        ({"arch": "encoder", "layers": 1000}, {"encoder": (6.687403, 0.105737)}),
        ({"arch": "decoder", "layers": 1000, "rule": "deepnorm-skip"}, {"decoder": (6.687403, 0.105737)}),
        (
            {"arch": "encoder-decoder", "layers": 100, "encoder_layers": 100},
            {"encoder": (3.415742, 0.206310), "decoder": (4.161791, 0.169904)},
        ),
        (
            {"arch": "encoder-decoder", "layers": 500, "encoder_layers": 500},
            {"encoder": (5.648240, 0.124765), "decoder": (6.223330, 0.113622)},
        ),
    ],
)
def test_golden_constants(arguments, golden):
    found = megadeep.deepnorm_constants(**arguments)
    assert {stack: (round(c.alpha, 6), round(c.beta, 6)) for stack, c in found.items()} == golden


@pytest.mark.parametrize(
    "arguments",
    [
        {"layers": 0},
        {"layers": 2, "rule": "deep"},
        {"layers": 2, "arch": "gpt"},
        {"layers": 2, "encoder_layers": 2},
    ],
)
def test_constants_refuse_nonsense(arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        megadeep.deepnorm_constants(**arguments)


def initial_values(shard, seed=0):
    values = torch.empty(len(shard.span))
    shard.write_initial_values(seed, values)
    return values


@pytest.mark.parametrize(
    "settings",
    [
        {"residual": "deepnorm"},
        {"residual": "deepnorm-skip"},
        {"residual": "pre-ln", "tie_embeddings": False},
        {"residual": "keel"},
        {"residual": "post-ln", "beta": 0.5},
        {"residual": "deepnorm", "arch": "encoder-decoder", "activation": "swiglu", "kv_heads": 2},
        {"residual": "deepnorm-skip", "arch": "encoder-decoder"},
    ],
    ids=str,
)
def test_every_stage_draws_the_spread_of_the_global_depth(settings):
    spec = spec_of(seq_len=64, layers=10, hidden=128, **settings)
    scaled = {"v", "out", "up", "gate", "down"} | ({"q", "k"} if "skip" in settings["residual"] else set())
    layers_seen = []
    for plan in plan_stages(spec, 3):
        stage = Stage(spec, [plan], Runtime(TensorGroup(rank=1, size=2)))
        assert not list(stage.parameters())  # Building allocates nothing.
        for shard in (shard for slot in slots_of(stage) for shard in slot.shards):
            values, stack = initial_values(shard), shard.name.partition(".")[0]
            role, kind = shard.name.split(".")[-2:]
            if kind == "bias" or role.endswith("norm"):
                assert (values == (kind == "weight")).all(), shard.name
                continue
            std = 8 / 128 if spec.config.tie_embeddings else 128**-0.5
            if ".layers." in shard.name:
                std = math.sqrt(2 / sum(shard.shape)) * (
                    constants(spec.config, stack)[1] if role in scaled else 1
                )
                layers_seen += [shard.name] if role == "down" else []
            assert values.std().item() == pytest.approx(std, rel=0.05), shard.name
    assert len(layers_seen) == len(set(layers_seen)) == 10 + spec.config.encoder_layers


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_beta_on_the_output_changes_only_the_scale_of_the_feed_forward(activation):
    published, output = (
        Transformer(spec_of(activation=activation, beta=0.25, beta_placement=placement))
        for placement in ("published", "output")
    )
    for model in (published, output):
        model.initialise(seed=0)
    factors, found = {"up": 4, "gate": 4, "down": 0.25}, output.named_weights()
    for name, weight in published.named_weights().items():
        assert torch.equal(found[name], weight * factors.get(name.split(".")[-2], 1)), name


def test_a_wide_tied_model_starts_near_the_loss_of_a_uniform_guess():
    model = Transformer(
        spec_of(hidden=1024, ffn_hidden=64, layers=1, alpha=4, vocabulary=VocabularySpec(2000))
    )
    model.initialise(seed=0)
    inputs, targets = torch.randint(2000, (2, 8, 9), generator=torch.Generator().manual_seed(0))
    assert torch.nn.functional.cross_entropy(model(inputs).mT, targets) < math.log(2000) + 0.5


def test_a_span_of_the_initial_values_is_that_span_of_the_whole():
    whole, generator = Shard.of(TensorSpec("w", (700, 300), std=0.5)), random.Random(0)
    values = initial_values(whole)
    for _ in range(10):
        start, stop = sorted(generator.sample(range(210_001), 2))
        assert torch.equal(initial_values(whole.part(start, stop)), values[start:stop])
    for other in (initial_values(whole, seed=1), initial_values(Shard.of(whole.tensor._replace(name="v")))):
        assert abs(torch.corrcoef(torch.stack([values, other]))[0, 1]) < 0.01


def test_the_draws_are_normal():
    values = rng.normal(rng.key(0), torch.arange(200_000)).sort().values
    distance = (torch.special.ndtr(values) - torch.linspace(0, 1, len(values))).abs().max()
    assert distance < 1.63 / math.sqrt(len(values))  # Kolmogorov-Smirnov at 1%


def test_subkeys_are_splitmix64():
    first = rng.subkeys(0, torch.arange(2)).tolist()
    assert [key % 2**64 for key in first] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
