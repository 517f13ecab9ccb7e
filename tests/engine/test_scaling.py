"""The multipliers, against values worked out by hand, and what a stored run keeps of them."""

import subprocess
import sys

import pytest

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from tests.runs import multipliers_by_name

S = 256  # sublayers of 128 layers: α = 4 and β = 1 / (4·√2)
ALPHA, BETA = 4, 32**-0.5
PAIRS = {"arch": "encoder-decoder", "encoder_layers": 27, "layers": 27}
GATED = "tests.model.own_classes:GatedAttention"


def multipliers(name, model=None, /, **optimizer):
    words = [f"model.{key}={value}" for key, value in ({"layers": 128} | (model or {})).items()]
    config = load_config(PUBLISHED, words + [f"optimizer.{key}={value}" for key, value in optimizer.items()])
    name = name if name.startswith(("embed", "head", "decoder", "encoder")) else f"decoder.layers.3.{name}"
    return multipliers_by_name(config)[name]


@pytest.mark.parametrize(
    ("name", "model", "lr", "eps"),
    [
        ("attn.q.weight", {}, 2 * S**-0.25, BETA**2 / ALPHA),
        ("attn.v.weight", {}, 2**0.5 * S**-0.5, BETA / ALPHA),
        ("attn.out.weight", {}, 2**0.5 * S**-0.5 / 8, BETA / ALPHA),
        ("ffn.up.weight", {}, 2**1.5 * S**-0.5, BETA / ALPHA),
        ("ffn.up.bias", {}, 2**0.5 * S**-0.5, BETA / ALPHA),
        ("ffn.down.bias", {}, S**-0.75, 1 / ALPHA),
        ("ffn_norm.weight", {}, 1 / S, 1),
        ("decoder.layers.127.ffn_norm.weight", {}, 1, 1),
        ("embed.tokens.weight", {}, 1, 1),
        ("ffn.gate.weight", {"activation": "swiglu"}, 2 * S**-0.25, BETA**2 / ALPHA),
        ("ffn.up.weight", {"beta_placement": "output"}, 1, BETA**2 / ALPHA),
        ("ffn.down.weight", {"beta_placement": "output"}, S**-0.75 / 8, 1 / ALPHA),
        ("attn.k_norm.weight", {"qk_norm": True}, 2 * S**-0.25, BETA**2 / ALPHA),
        ("attn.v.weight", {"alpha": 2, "beta": 0.5}, 4 / S, 1 / 4),
        ("attn.v.weight", {"residual": "deepnorm-skip"}, 2**0.5 * S**-0.75, BETA),
        ("decoder.layers.127.ffn_norm.bias", {"residual": "deepnorm-skip"}, 1 / S, 1),
        ("decoder.final_norm.weight", {"residual": "deepnorm-skip"}, 1, 1),
        ("attn.out.weight", {"residual": "pre-ln"}, S**-0.5, S**-0.5),
        ("attn_norm.weight", {"residual": "pre-ln"}, S**-0.5, S**-0.5),
        # CompleteP: a branch over S, as a factor on its last matrix.
        ("ffn.down.weight", {"residual": "pre-ln", "beta": S**-0.5, "beta_placement": "output"}, 1 / S, 1),
        ("ffn.up.weight", {"residual": "pre-ln", "beta": S**-0.5, "beta_placement": "output"}, 1, 1 / S),
        ("cross.v.weight", PAIRS, 2**0.5 / 9, 2**-0.5 / 9),
        ("encoder.layers.3.attn_norm.weight", PAIRS, 1 / 54, 1),
        ("encoder.layers.26.ffn_norm.weight", PAIRS | {"layers": 9}, 1, 1),
        ("attn.out.weight", {"attention_class": GATED}, 2**-0.5 * S**-0.5, BETA / ALPHA),
        ("attn.qkv.bias", {"attention_class": GATED}, S**-0.75, 1 / ALPHA),
    ],
)
def test_adamws_follow_from_alpha_beta_and_the_depth(name, model, lr, eps):
    assert multipliers(name, model) == pytest.approx((lr, eps, 1 / lr))


@pytest.mark.parametrize(
    ("name", "model", "lr"),
    [
        ("attn.q.weight", {}, 1),
        ("attn.out.weight", {}, (8 / S) ** 0.125),
        ("attn_norm.weight", {}, 8 / S),
        ("ffn.up.weight", {"beta_placement": "output"}, (8 / S) ** 0.125 / BETA),
        ("ffn.down.weight", {"beta_placement": "output"}, (8 / S) ** 0.125 * BETA),
        ("attn.q.weight", {"residual": "deepnorm-skip"}, 1 / ALPHA),
        ("ffn.down.weight", {"residual": "pre-ln"}, 1),
    ],
)
def test_muons_fall_far_less(name, model, lr):
    assert multipliers(name, model, name="muon").lr == pytest.approx(lr)


def test_none_leaves_the_rate_eps_and_decay_alone():
    for name in ("attn_norm.bias", "attn.q.weight", "ffn.down.bias"):
        assert multipliers(name, {"layers": 1000}, depth_scaling="none") == (1, 1, 1)


def test_a_users_own_rates_replace_the_derived_ones():
    for name, lr in {"attn_norm.weight": 0.2, "attn.q.weight": 0.0, "ffn.down.bias": 0.0}.items():
        assert multipliers(name, norm_rate=0.2, branch_rate=0) == (lr, 1, 1)


@pytest.mark.parametrize(
    ("tensor", "tied", "name", "wanted"),
    [
        ("attn.q.weight", True, "adamw", (1 / 4, 1 / 4, 4)),
        ("attn.q.weight", True, "muon", (1 / 2, 1 / 4, 2)),
        ("attn.q.bias", True, "adamw", (1, 1, 1)),
        ("decoder.layers.0.attn.out.bias", True, "adamw", (1 / 4, 1, 4)),
        ("embed.tokens.weight", True, "muon", (1 / 4, 1, 4)),
        ("embed.tokens.weight", False, "adamw", (1 / 2, 1, 2)),
        ("head.weight", False, "adamw", (1 / 4, 1, 4)),
    ],
)
def test_four_times_the_base_width(tensor, tied, name, wanted):
    options = {"name": name, "base_hidden": 16, "depth_scaling": "none"}
    assert multipliers(tensor, {"tie_embeddings": tied}, **options) == pytest.approx(wanted)


@pytest.mark.slow
def test_it_needs_no_torch():
    code = "import sys, megadeep.optim.scaling; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
