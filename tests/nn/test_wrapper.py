import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from megadeep.nn import DeepNorm, DeepNormBlock
from megadeep.rules import RULES

WIDTH = 12
FORMULAS = {
    "deepnorm": lambda x, f, alpha, outer, inner: outer(alpha * x + f(x)),
    "deepnorm-skip": lambda x, f, alpha, outer, inner: alpha * outer(x) + f(x),
    "post-ln": lambda x, f, alpha, outer, inner: outer(x + f(x)),
    "pre-ln": lambda x, f, alpha, outer, inner: x + f(inner(x)),
    "keel": lambda x, f, alpha, outer, inner: outer(alpha * x + f(inner(x))),
}
ALPHAS = {"deepnorm": 2.5, "deepnorm-skip": 2.5, "post-ln": 1.0, "pre-ln": 1.0, "keel": 6.0}
FP32 = {"rtol": 1e-4, "atol": 1e-4}
every_rule = pytest.mark.parametrize("rule", RULES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wrap(rule="deepnorm", sublayer=None, **options):
    """A wrapper whose norms are far from their initial values."""
    if sublayer is None:
        sublayer = nn.Sequential(nn.Linear(WIDTH, 20), nn.Tanh(), nn.Linear(20, WIDTH))
    block = DeepNorm(sublayer, WIDTH, ALPHAS[rule], rule, **options)
    for name, parameter in block.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter)
    return block


def formula(rule, block, x, sublayer=None, norm="layernorm", eps=None):
    eps = eps or (1e-6 if rule == "deepnorm-skip" else 1e-5)

    def normalize(module, value):
        if norm == "layernorm":
            value = value - value.mean(-1, keepdim=True)
        scaled = value / (value.square().mean(-1, keepdim=True) + eps).sqrt() * module.weight
        return scaled + module.bias if norm == "layernorm" else scaled

    outer, inner = (lambda v: normalize(block.norm, v)), (lambda v: normalize(block.input_norm, v))
    return FORMULAS[rule](x, sublayer or block.sublayer, ALPHAS[rule], outer, inner)


def with_gradients(y, x, block):
    upstream = torch.arange(y.numel()).sin().view(y.shape).to(y.dtype)
    return [tensor.double() for tensor in (y, *torch.autograd.grad(y, [x, *block.parameters()], upstream))]


def stream(dtype=torch.float32):
    return torch.randn(3, 5, WIDTH, dtype=dtype, requires_grad=True)


@every_rule
@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm"])
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_rule_equals_its_float64_formula(rule, norm, kernels):
    block, x = wrap(rule, norm=norm, kernels=kernels), stream()
    exact, exact_x = copy.deepcopy(block).double(), x.detach().double().requires_grad_()
    want = with_gradients(formula(rule, exact, exact_x, norm=norm), exact_x, exact)
    assert_close(with_gradients(block(x), x, block), want, **FP32)


@every_rule
@pytest.mark.parametrize("eps", [None, 0.1])
def test_double_keeps_all_digits_and_so_shows_eps(rule, eps):
    block, x = wrap(rule, eps=eps).double(), stream(torch.float64)
    want = with_gradients(formula(rule, block, x, eps=eps), x, block)
    assert_close(with_gradients(block(x), x, block), want, rtol=1e-11, atol=1e-11)


def test_the_native_kernel_joins_the_branch():
    assert "FusedNorm" in wrap()(stream()).grad_fn.name()


@every_rule
@pytest.mark.parametrize("by_keyword", [False, True])
def test_self_attention_reads_one_input_and_keeps_its_weights(rule, by_keyword):
    block, x = wrap(rule, nn.MultiheadAttention(WIDTH, 2, batch_first=True)), stream()
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    y, weights = block(x, key=x, value=x, attn_mask=mask) if by_keyword else block(x, x, x, attn_mask=mask)
    assert_close(y, formula(rule, block, x, lambda v: block.sublayer(v, v, v, attn_mask=mask)[0]), **FP32)
    assert weights.shape == (3, 5, 5) and not weights.triu(1).any()


@every_rule
def test_cross_attention_reads_its_memory_as_given(rule):
    block, x, memory = wrap(rule, nn.MultiheadAttention(WIDTH, 2)), stream(), 3 * stream()
    y, _ = block(x, memory, memory)
    assert_close(y, formula(rule, block, x, lambda v: block.sublayer(v, memory, memory)[0]), **FP32)


def test_a_named_tuple_keeps_its_names():
    Output = namedtuple("Output", "hidden loss")

    class Router(nn.Module):
        def forward(self, x):
            return Output(x.sin(), 7)

    block, x = wrap(sublayer=Router()), stream()
    assert block(x).loss == 7
    assert_close(block(x).hidden, formula("deepnorm", block, x, torch.sin), **FP32)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_stream_in_fp32(rule, dtype):
    block, x = wrap(rule, nn.Linear(WIDTH, WIDTH)), stream(dtype)
    # A branch that a bf16 stream would round away, and whose own rounding is then negligible.
    nn.init.normal_(block.sublayer.weight, std=1e-4)
    nn.init.constant_(block.sublayer.bias, 1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        y = block(x)
    assert_close(y, formula(rule, block, x.float()), **FP32)
    y.sum().backward()
    assert block.sublayer.weight.grad.any()


@every_rule
def test_a_bfloat16_module_stays_in_bfloat16(rule):
    block, x = wrap(rule).to(torch.bfloat16), stream(torch.bfloat16)
    y = block(x)
    assert y.dtype == torch.bfloat16
    want = formula(rule, copy.deepcopy(block).double(), x.double())
    assert (y - want).norm() < 2**-7 * want.norm()
    y.square().sum().backward()
    assert all(parameter.grad.any() for parameter in block.parameters())


@pytest.mark.parametrize(
    ("rule", "norm", "names"),
    [
        ("deepnorm", "layernorm", {"norm.weight", "norm.bias"}),
        ("pre-ln", "layernorm", {"input_norm.weight", "input_norm.bias"}),
        ("keel", "rmsnorm", {"input_norm.weight", "norm.weight"}),
    ],
)
def test_state_dict_and_deepcopy_hold_everything(rule, norm, names):
    block, other = (wrap(rule, nn.Linear(WIDTH, WIDTH), norm=norm) for _ in range(2))
    x = stream()
    assert set(block.state_dict()) == names | {"sublayer.weight", "sublayer.bias"}
    want, twin = block(x), copy.deepcopy(block)
    other.load_state_dict(block.state_dict())
    for parameter in block.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(other(x), want) and torch.equal(twin(x), want)


@pytest.mark.parametrize("rule", ["deepnorm-skip", "keel"])
def test_compiles_to_one_graph(rule):
    block, x = wrap(rule, nn.MultiheadAttention(WIDTH, 2), dropout=0.25), stream()
    results = []
    for call in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(with_gradients(call(x, x, x)[0], x, block))
    assert_close(*results, **FP32)


@pytest.mark.parametrize("rule", ["deepnorm-skip", "pre-ln"])
def test_dropout_acts_on_the_branch_in_training_only(rule):
    block, x = wrap(rule, nn.Sigmoid(), dropout=0.25), torch.randn(500, WIDTH)
    skip = formula(rule, block, x, torch.zeros_like)
    branch = formula(rule, block, x) - skip
    factors = (block(x) - skip) / branch
    kept = factors > 0.5
    assert_close(factors * branch, kept * branch / 0.75, **FP32)
    assert 0.72 < kept.float().mean() < 0.78
    assert not torch.equal(block(x), block(x))
    assert_close(block.eval()(x), skip + branch, **FP32)


def test_activation_checkpointing_draws_the_same_mask():
    block, x = wrap(dropout=0.5), stream()
    results = []
    for call in (block, lambda v: checkpoint(block, v, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(with_gradients(call(x), x, block))
    assert_close(*results, rtol=0, atol=0)


def test_block_equals_its_formula():
    alpha, init_scale = (2 * 32) ** 0.25, (8 * 32) ** -0.25
    block, x = DeepNormBlock(512, alpha, init_scale), torch.randn(16, 10, 512)
    torch.manual_seed(0)
    first, second = nn.Linear(512, 512), nn.Linear(512, 512)
    hidden = F.gelu(F.linear(x, init_scale * first.weight, first.bias))
    want = alpha * F.layer_norm(x, [512], eps=1e-6) + F.linear(
        hidden, init_scale * second.weight, second.bias
    )
    assert block(x).shape == (16, 10, 512)
    assert_close(block(x), want)
    assert_close(block(x), block.alpha * block.norm(x) + block.sublayer(x))
    assert type(block.norm) is nn.LayerNorm and block.norm.eps == 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sublayer": torch.sin}, "sublayer must be a torch.nn.Module"),
        ({"d_model": 0}, "d_model=0"),
        ({"alpha": float("nan")}, "alpha=nan"),
        ({"alpha": torch.ones(())}, "alpha must be a number"),
        ({"rule": "postln"}, "rule='postln' is not one of"),
        ({"rule": "pre-ln"}, "alpha=2.0 must be 1"),
        ({"dropout": 1}, "dropout=1"),
        ({"norm": "batchnorm"}, "norm='batchnorm'"),
        ({"eps": -1}, "eps=-1"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DeepNorm(**{"sublayer": nn.Identity(), "d_model": WIDTH, "alpha": 2.0, **change})


def test_bad_inputs_and_outputs_are_named():
    class Listing(nn.Module):
        def forward(self, x):
            return [x]

    with pytest.raises(ValueError, match=r"shape \(2, 7\), but d_model=12"):
        wrap()(torch.ones(2, 7))
    with pytest.raises(ValueError, match=r"branch has shape \(3, 5, 1\)"):
        wrap(sublayer=nn.Linear(WIDTH, 1))(stream())
    with pytest.raises(TypeError, match=r"Listing must return a tensor.* gave a list"):
        wrap(sublayer=Listing())(stream())
