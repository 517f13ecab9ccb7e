"""A mixture in one process: its equations, its size at the start, its learning rates and its settings."""

import pytest
import torch

from megadeep import load_config
from megadeep.config.experts import ExpertsConfig
from megadeep.errors import UserError
from megadeep.model.cuts import idle_parameters, model_flops
from megadeep.model.transformer import Transformer
from megadeep.ops.experts.routing import choose
from megadeep.rules import RULES
from tests.engine.test_families import ENCODER, PAIRS
from tests.experts.support import MODERN, SHORT, assert_first_step_is_the_equations, experts
from tests.gpu.support import GPU
from tests.model.models import ARCHS, random_model, spec_of
from tests.model.test_description import multipliers
from tests.model.test_equations import assert_matches_its_equations

TWO_OF_SIX = {"count": 6, "active": 2}
LOSSES = {"balance": "sequence", "balance_weight": 0.1, "z_loss": 0.01}
slow = pytest.mark.slow


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("rule", RULES)
def test_it_matches_its_equations_in_each_family_and_under_each_rule(arch, rule):
    assert_matches_its_equations(arch=arch, residual=rule, experts=TWO_OF_SIX | {"shared": 1})


@pytest.mark.parametrize(
    ("keys", "others"),
    [
        ({"scores": "sigmoid"}, {"activation": "swiglu", "bias": False}),
        ({"scores": "sigmoid", "normalise": False, "shared": 2}, {"activation": "swiglu"}),
        ({"active": 1, "dense_layers": 1}, {"activation": "relu"}),
        ({"active": 6, "every": 2, "ffn_hidden": 5, "scale": 1.5}, {"streams": 2}),
    ],
)
def test_each_option_matches_its_equations(keys, others):
    assert_matches_its_equations(arch="decoder", experts=TWO_OF_SIX | keys, **others)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(experts(shared=1), id="decoder"),
        pytest.param(PAIRS | SHORT | experts(scores="sigmoid", every=2, **LOSSES), id="padded pairs"),
        pytest.param(PAIRS | SHORT | experts(active=1) | {"run.kernels": "torch"}, id="plain", marks=slow),
        pytest.param(
            ENCODER | SHORT | MODERN | experts(shared=1, **LOSSES) | GPU, id="encoder on a GPU", marks=slow
        ),
        pytest.param(
            MODERN | experts(count=64, ffn_hidden=16, scores="sigmoid", normalise=False),
            id="idle experts",
            marks=slow,
        ),
    ],
)
def test_a_training_step_matches_the_equations(tmp_path, settings):
    assert_first_step_is_the_equations(tmp_path, settings)


def test_a_tie_goes_to_the_lowest_number_and_the_bias_steers_the_choice():
    logits = torch.tensor([[0.0, 1, 1, 1], [2, 2, 2, 2], [torch.nan, 0, torch.nan, torch.nan]])
    assert choose(logits, torch.zeros(4), 2).tolist() == [[1, 2], [0, 1], [1, 0]]
    assert choose(logits[:2], torch.tensor([0, 0, 0, 0.5]), 2).tolist() == [[3, 1], [3, 0]]


@pytest.mark.parametrize(
    ("keys", "numbers"),
    [
        ({}, range(7)),
        ({"dense_layers": 2}, range(2, 7)),
        ({"every": 2}, [1, 3, 5]),
        ({"every": 3, "dense_layers": 3}, [5]),
    ],
)
def test_which_layers_are_mixtures(keys, numbers):
    tensors = spec_of(layers=7, residual="keel", experts=TWO_OF_SIX | keys).tensors()
    assert [each.layer for each in tensors if each.role == "router"] == list(numbers)


def test_by_default_a_token_uses_as_much_as_in_the_dense_model():
    dense, sparse = (spec_of(bias=False, experts=each) for each in (None, TWO_OF_SIX | {"shared": 1}))
    sizes = [sum(tensor.numel for tensor in each.tensors()) for each in (dense, sparse)]
    assert sizes[1] - idle_parameters(sparse) == sizes[0] + 3 * 6 * (24 + 1)
    assert model_flops(sparse) == model_flops(dense) + 3 * 2 * 6 * 24


@pytest.mark.parametrize("rule", ["deepnorm", "deepnorm-skip"])
@pytest.mark.parametrize(
    "keys",
    [
        {"active": 2},
        {"active": 8, "shared": 1},
        {"active": 1},
        {"active": 4, "normalise": False},
        {"active": 4, "scores": "sigmoid"},
        {"active": 1, "scores": "sigmoid"},
    ],
)
def test_a_new_mixtures_branch_is_about_as_large_as_the_dense_one(rule, keys):
    def size(mixture):
        model = Transformer(spec_of(layers=2, hidden=64, residual=rule, experts=mixture))
        model.initialise(seed=0)
        reads = model.spec.site(*model.spec.config.stacks).stack.reads
        x = reads * torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
        return model.stage.blocks()["decoder", 1]["ffn"].sublayer(x, None).value.norm().item()

    assert size({"count": 32} | keys) == pytest.approx(size(None), rel=0.2)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("layers", [4, 64])
def test_an_expert_gets_the_dense_rate_times_the_root_of_its_share_of_the_tokens(optimizer, layers):
    settings = {"layers": layers, "activation": "swiglu"}
    dense = multipliers(settings, name=optimizer)
    sparse = multipliers(settings | {"experts": TWO_OF_SIX | {"shared": 1}}, name=optimizer)
    for name, want in dense.items():
        is_copied = ".ffn." in name and not name.endswith("down.bias")
        assert sparse[name.replace(".ffn.", ".ffn.shared.") if is_copied else name] == want, name
        if is_copied:
            routed = want.lr / 3**0.5, want.eps, want.decay * 3**0.5
            assert sparse[name.replace(".ffn.", ".ffn.experts.5.")] == pytest.approx(routed), name
    if optimizer == "muon":
        query, router = (sparse[f"decoder.layers.0.{each}.weight"] for each in ("attn.q", "ffn.router"))
        assert router.lr == query.lr / 4


def test_the_derived_scales_stay_as_stored_runs_have_them():
    cases = [{"active": 4}, {"active": 1}, {"active": 1, "scores": "sigmoid"}]
    scales = [ExpertsConfig(count=16, **keys).gate_scale for keys in cases]
    assert scales == pytest.approx([4, 3.3712, 1.1398], abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.experts.active=9"], "active=9 is more experts than count=8"),
        (["parallel.expert=3"], "model.experts.count=8 must be a multiple of parallel.expert=3"),
        (["parallel.expert=4", "parallel.data=2"], "parallel.data=2 must be a multiple of parallel.expert=4"),
        (["parallel.expert=2", "model.experts=null"], "parallel.expert=2 needs model.experts"),
        (
            ["parallel.tensor=4", "model.experts.ffn_hidden=3"],
            "experts.ffn_hidden=3 is below parallel.tensor=4",
        ),
        (["model.experts.dense_layers=24"], "leave no mixture among 24 layer"),
        (["model.ffn_class=tests.model.own_classes:Experts"], "both replace the feed-forward"),
        (["model.experts.count=1025"], "model.experts.count.*1024"),
        (["parallel.experts=2"], r"did you mean parallel.expert\?"),
        (["model.experts.ffn_hidden=8", "model.ffn_hidden=64"], "model.ffn_hidden would have no effect"),
        (["model.experts.activ=1"], "model.experts.activ"),
        (["model.experts.balance_weight=0.1"], "no effect: it needs model.experts.balance=sequence"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", ["model.experts={count: 8, active: 2}", *overrides])


def test_a_file_changes_single_keys_of_its_bases_experts_and_an_override_takes_the_blame(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("extends: deep-30b-a3b\nmodel: {experts: {count: 128}}")
    base = load_config("deep-30b-a3b").model.experts
    assert load_config(path).model.experts == base.model_copy(update={"count": 128})
    with pytest.raises(UserError, match=r"^model.experts=.*active=9 is more"):
        load_config("tiny-moe", ["model.experts.active=9"])


@pytest.mark.parametrize(("dense", "active", "width"), [(176, 4, 48), (5632, 6, 960), (5632, 8, 704)])
def test_the_default_width_suits_the_grouped_gemm(dense, active, width):
    assert spec_of(ffn_hidden=dense, experts={"count": 8, "active": active}).config.expert_width == width


def test_under_autocast_the_unsplit_model_still_routes_in_fp32():
    mixture = random_model(experts=TWO_OF_SIX | {"shared": 1}).stage.blocks()["decoder", 0]["ffn"].sublayer
    x = torch.randn(4096, 24, generator=torch.Generator().manual_seed(0))
    want = mixture.formula(x)
    with torch.autocast("cpu", torch.bfloat16):
        errors = (mixture.formula(x) - want).norm(dim=1)
    assert 0 < (errors / want.norm(dim=1)).max() < 0.05  # Another expert would be off by far more.


def test_the_expert_ranks_are_taken_from_the_launchers():
    config = load_config("tiny", ["model.experts={count: 8, active: 2}", "parallel.expert=2"])
    assert (config.layout().data, config.layout(4).data) == (2, 4)
    with pytest.raises(UserError, match=r"started 3 rank.*parallel.expert=2 needs a multiple of 2"):
        config.layout(3)
