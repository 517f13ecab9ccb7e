import pytest
import torch
from torch import nn

from megadeep.nn import DeepNorm, parameter_groups
from megadeep.rules import RULES, Depth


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
def test_the_rules_factors_apply_and_only_matrices_decay(rule):
    model, (norms, branches) = stack(rule), RULES[rule].lr_multipliers(Depth("decoder", 110))
    assert (norms < 1, branches < 1) == (rule.startswith("deepnorm"),) * 2
    matrices = ("sublayer.weight", "in_proj_weight", "out_proj.weight")
    assert settings(model) == {
        name: (
            0.5 * (norms if ".norm." in name else branches if ".sublayer." in name else 1),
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
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        parameter_groups(**{"model": stack("deepnorm", layers=1), "lr": 1.0, **change})
