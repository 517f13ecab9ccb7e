import pytest
import torch
from torch import nn

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.nn import DeepNorm, apply_beta, parameter_groups
from megadeep.rules import RULES
from tests.runs import multipliers_by_name


def stack(rule, layers=110):
    blocks = [DeepNorm(nn.Linear(4, 4), 4, 1.0 if rule == "pre-ln" else 2.0, rule) for _ in range(2 * layers)]
    return nn.Sequential(*blocks, nn.LayerNorm([2, 4]), nn.MultiheadAttention(4, 2, add_bias_kv=True))


def settings(model, **options):
    """Each parameter's rate and decay, as an optimizer holds them."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = torch.optim.AdamW(parameter_groups(model, 0.5, 0.1, **options)).param_groups
    assert groups[0]["lr"] == 0.5
    return {names[p]: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}


@pytest.mark.parametrize("rule", RULES)
def test_without_multipliers_only_matrices_decay(rule):
    model = stack(rule)
    matrices = ("sublayer.weight", "in_proj_weight", "out_proj.weight")
    assert settings(model, depth_scaling="none") == {
        name: (
            0.5,
            0.1 if name.endswith(matrices) else 0.0,
        )
        for name, _ in model.named_parameters()
    }


def test_a_part_of_a_model_takes_the_whole_depth():
    part = settings(stack("deepnorm", layers=1), sublayers=40)
    assert part["0.norm.weight"] == settings(stack("deepnorm", layers=20))["0.norm.weight"]


def test_frozen_parameters_are_left_out():
    model = stack("deepnorm", layers=1)
    model[0].requires_grad_(False)
    assert set(settings(model)) == {name for name, _ in model.named_parameters() if not name.startswith("0.")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Linear(2, 2)}, "Linear holds no megadeep.nn.DeepNorm"),
        ({"lr": 0}, "lr=0"),
        ({"weight_decay": -1}, "weight_decay=-1"),
        ({"sublayers": 0}, "sublayers=0"),
        ({"base_hidden": 0}, "base_hidden=0"),
        ({"beta": 1e-200}, "beta=1e-200 must be between"),
        ({"depth_scaling": "auto"}, "depth_scaling='auto' is not one of derived"),
        ({"optimizer": "sgd"}, "optimizer='sgd'"),
        ({"beta_placement": "down"}, "beta_placement='down'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        parameter_groups(**{"model": stack("deepnorm", layers=1), "lr": 1.0, **change})


def linears(**widths):
    return nn.ModuleDict({name: nn.Linear(*shape) for name, shape in widths.items()})


@pytest.mark.parametrize("rule", ["deepnorm", "deepnorm-skip", "pre-ln"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("activation", "placement"), [("gelu", "published"), ("swiglu", "output")])
def test_derived_groups_are_the_trainers(rule, optimizer, activation, placement):
    model_keys = {"residual": rule, "activation": activation, "beta_placement": placement, "hidden": 8}
    words = [f"model.{key}={value}" for key, value in model_keys.items()]
    config = load_config(PUBLISHED, [*words, f"optimizer.name={optimizer}", "optimizer.base_hidden=2"])
    scaling, alpha = (
        multipliers_by_name(config),
        RULES[rule].constants(*config.model.stacks)[0],
    )
    gate = {"gate": (8, 32)} if activation == "swiglu" else {}
    attn = DeepNorm(linears(q=(8, 8), k=(8, 8), v=(8, 8), out=(8, 8)), 8, alpha, rule)
    model = nn.ModuleDict(
        {"attn": attn, "ffn": DeepNorm(linears(up=(8, 32), down=(32, 8), **gate), 8, alpha, rule)}
    )
    options = {"optimizer": optimizer, "beta_placement": placement, "base_hidden": 2, "sublayers": 48}
    groups = parameter_groups(model, 0.5, 0.1, depth_scaling="derived", eps=1e-6, **options)
    group_of = {parameter: group for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        whole = name.replace(".sublayer", "").replace(".input_norm", ".norm").replace(".norm", "_norm")
        lr, eps, decay = scaling[f"decoder.layers.1.{whole}"]
        group, is_matrix = group_of[parameter], parameter.ndim == 2
        assert (group["lr"], group["weight_decay"]) == pytest.approx((0.5 * lr, 0.1 * decay * is_matrix)), (
            name
        )
        assert group.get("muon", False) == (optimizer == "muon" and is_matrix)
        assert group.get("eps") == (None if group.get("muon") else pytest.approx(1e-6 * eps, abs=0))


def unnamed_layer():
    ffn = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    return nn.Sequential(DeepNorm(nn.MultiheadAttention(8, 2), 8, 4.0), DeepNorm(ffn, 8, 4.0))


def test_packed_rows_take_their_lowest_rate_and_a_feed_forward_is_known_by_its_shape():
    model = nn.Sequential(unnamed_layer(), nn.Linear(8, 8))
    found = settings(model, depth_scaling="derived", sublayers=256, beta=0.125)
    v = 0.5 * 4 / (256 * 0.125)
    rates = {"0.sublayer.in_proj_weight": v, "0.sublayer.out_proj.weight": v / 8}
    rates |= {"1.sublayer.0.weight": 2 * v, "1.sublayer.2.weight": v / 8}
    assert {name: found[f"0.{name}"][0] for name in rates} == pytest.approx(rates)


def test_the_output_placement_puts_beta_squared_on_the_feed_forwards_last_layer():
    model = unnamed_layer()
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    apply_beta(model, 0.5, beta_placement="output")
    for name, gain in {"0.sublayer.out_proj": 0.5, "1.sublayer.0": 1, "1.sublayer.2": 0.25}.items():
        assert torch.equal(model.get_parameter(f"{name}.weight"), gain * before[f"{name}.weight"])
    with pytest.raises(ValueError, match="found no feed-forward"):
        apply_beta(model[1].sublayer, 0.5, beta_placement="output")
