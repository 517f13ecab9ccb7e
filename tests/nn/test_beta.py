import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from megadeep.nn import DeepNorm, apply_beta

BETA = 0.25
WIDTH = 4


def filled(module):
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    return module


def scaled_rows(module):
    """For each parameter that no longer holds ones, the value in each of its blocks of WIDTH rows."""
    return {
        name: [block.unique().item() for block in parameter.split(WIDTH)]
        for name, parameter in module.named_parameters()
        if (parameter != 1).any()
    }


def linears(**blocks):
    return filled(nn.ModuleDict({name: nn.Linear(WIDTH, count * WIDTH) for name, count in blocks.items()}))


@pytest.mark.parametrize(("rule", "qk"), [("deepnorm", 1), ("deepnorm-skip", BETA)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_each_third_of_the_packed_weight(rule, qk, wrapped):
    attention = filled(nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True))
    if wrapped:
        apply_beta(DeepNorm(attention, WIDTH, 2.0, rule), BETA)
    else:
        apply_beta(attention, BETA, rule)
    assert scaled_rows(attention) == {"in_proj_weight": [qk, qk, BETA], "out_proj.weight": [BETA]}


@pytest.mark.parametrize(("rule", "letters"), [("deepnorm", "v"), ("deepnorm-skip", "qkv")])
def test_unpacked_attention(rule, letters):
    attention = filled(nn.MultiheadAttention(WIDTH, 2, kdim=3, vdim=5))
    names = [*(f"{letter}_proj_weight" for letter in letters), "out_proj.weight"]
    assert apply_beta(attention, BETA, rule) == names
    assert scaled_rows(attention) == {name: [BETA] for name in names}


def test_queries_and_keys_are_known_by_name():
    spared = dict.fromkeys(["q", "k_proj", "query", "key_layer", "wq", "W_K", "to_q", "linear_k"], 1)
    others = dict.fromkeys(["v_proj", "wo", "w1", "fc", "proj", "block"], 1)
    module = linears(**spared, **others, qkv=3, c_attn=3, to_kv=2)
    apply_beta(module, BETA)
    assert scaled_rows(module) == {
        **{f"{name}.weight": [BETA] for name in others},
        "qkv.weight": [1, 1, BETA],
        "c_attn.weight": [1, 1, BETA],
        "to_kv.weight": [1, BETA],
    }


def test_roles_describe_other_layers():
    module = nn.ModuleDict({"attn": linears(qkv=4, ask=1, task=1, router=1)})
    apply_beta(module, BETA, roles={"attn.qkv": ["q", "q", "k", "v"], "ask": ["q"], "router": []})
    assert scaled_rows(module) == {"attn.qkv.weight": [1, 1, 1, BETA], "attn.task.weight": [BETA]}


def test_only_wrapped_branches_are_scaled():
    branch = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3), nn.LayerNorm(WIDTH), nn.Embedding(3, WIDTH))
    model = nn.Sequential(nn.Linear(9, WIDTH), DeepNorm(branch, WIDTH, 2.0), nn.Linear(WIDTH, 9))
    assert apply_beta(filled(model), BETA) == ["1.sublayer.0.weight"]
    assert scaled_rows(model) == {"1.sublayer.0.weight": [BETA]}


def test_shared_weights_are_scaled_once():
    layers = linears(k=1, first=1, second=1)
    layers["first"].weight = layers["second"].weight = layers["k"].weight
    apply_beta(nn.Sequential(DeepNorm(layers, WIDTH, 2.0), DeepNorm(layers, WIDTH, 2.0)), BETA)
    assert scaled_rows(layers) == {"k.weight": [BETA]}


def test_a_head_tied_to_the_embeddings_is_spared():
    model = linears(ffn=1, head=1)
    model["embed"] = filled(nn.Embedding(WIDTH, WIDTH))
    model["head"].weight = model["embed"].weight
    apply_beta(model, BETA)
    assert scaled_rows(model) == {"ffn.weight": [BETA]}


@pytest.mark.parametrize("module", [nn.LayerNorm(WIDTH), linears(q=1, k=1)])
def test_nothing_to_scale_is_an_error(module):
    with pytest.raises(ValueError, match="found nothing for β to scale"):
        apply_beta(module, BETA)


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ({}, {"beta": 0}, "beta=0"),
        ({}, {"rule": "deep"}, "rule='deep'"),
        ({}, {"roles": {"frist": ["q"]}}, "roles names 'frist'"),
        ({}, {"roles": {"first": ["query"]}}, "must be a list drawn from"),
        ({}, {"roles": {"first": ["q", "k", "v"]}}, "4 rows of first.weight do not divide"),
        ({"qkv_proj": nn.Linear(4, 6)}, {}, "cannot tell which rows of qkv_proj"),
        ({"query_key_value": nn.Linear(4, 12)}, {}, "cannot tell which rows of query_key_value"),
        ({"last": nn.LazyLinear(4)}, {}, "last.weight has no values yet"),
        ({"qkv": nn.LazyLinear(12)}, {}, "qkv.weight has no values yet"),
        ({"last": weight_norm(nn.Linear(4, 4))}, {}, "last.weight is computed"),
    ],
)
def test_an_error_changes_no_weight(layers, options, message):
    module = linears(first=1)
    module.update(layers)
    with pytest.raises(ValueError, match=message):
        apply_beta(module, **{"beta": BETA, **options})
    assert torch.all(module["first"].weight == 1)


def test_plural_names_and_a_packed_in_proj_are_recognised():
    module = linears(queries=1, to_keys=1, w_qs=1, w_ks=1, in_proj=3, linear_in=4)
    apply_beta(module, BETA)
    assert scaled_rows(module) == {"in_proj.weight": [1, 1, BETA], "linear_in.weight": [BETA] * 4}
