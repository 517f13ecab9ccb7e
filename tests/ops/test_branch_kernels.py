"""Attention and GEMMs as the trainer runs them, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from megadeep.ops import compat, gemm, native
from megadeep.ops.attention import Heads, Pattern
from megadeep.ops.backends import backend_for
from megadeep.ops.backends.cpu import gemm as cpu_gemm
from megadeep.ops.backends.cpu.gemm import OwnGemms
from tests.ops.cases import BF16, F32, TOLERANCES


def cpu(kernels="native"):
    return backend_for(torch.device("cpu"), kernels)


def assert_near(found, want, dtype):
    assert found.dtype == dtype
    assert (found.double() - want).abs().max() <= TOLERANCES[dtype] * max(want.abs().max(), 1)


def attention_in_float64(q, kv, heads, pattern):
    if kv is None:
        q, kv = q.tensor_split([heads.queries * heads.width], dim=1)
    q, k, v = (
        x.unflatten(0, (pattern.batch, -1)).unflatten(2, (-1, heads.width)) for x in (q, *kv.chunk(2, 1))
    )
    k, v = (x.repeat_interleave(heads.queries // heads.keys, dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / heads.width**0.5
    if pattern.mask is not None:
        scores = scores + pattern.mask
    if pattern.causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2).flatten(0, 1)


def random_attention(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    key_heads, dtype, kind = (
        pick([1, 2]),
        pick([F32, BF16]),
        pick(["causal", "full", "padded", "masked", "cross"]),
    )
    heads = Heads(key_heads * pick([1, 3]), key_heads, pick([1, 6, 8, 16, 20, 64]))
    batch, queries = pick([1, 3]), pick([1, 5, 16, 33, 70])
    keys, mask = pick([1, 9, 40]) if kind == "cross" else queries, None
    if kind in ("padded", "masked", "cross"):
        hidden = torch.rand(batch, 1, queries if kind == "masked" else 1, keys) < 0.4
        hidden[..., -1] = False
        mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)
    q_width, kv_width = heads.queries * heads.width, 2 * heads.keys * heads.width
    shapes = [(queries, q_width), (keys, kv_width)] if kind == "cross" else [(queries, q_width + kv_width)]
    inputs = [(2 * torch.randn(batch * rows, width)).to(dtype) for rows, width in shapes]
    return inputs, heads, Pattern(batch, mask, kind == "causal")


def test_our_attention_matches_float64_on_random_shapes(instruction_set):
    check_random_attention(cpu())


def test_pytorchs_attention_matches_float64_on_random_shapes():
    check_random_attention(cpu("torch"))


def check_random_attention(backend):
    for seed in range(120):
        inputs, heads, pattern = random_attention(seed)
        dtype, exact = inputs[0].dtype, [x.double().requires_grad_() for x in inputs]
        found = backend.attention(*[*(x.requires_grad_() for x in inputs), None][:2], heads, pattern)
        want = attention_in_float64(*[*exact, None][:2], heads, pattern)
        upstream = torch.randn(want.shape).to(dtype)
        assert_near(found, want, dtype)
        grads = (
            torch.autograd.grad(found, inputs, upstream),
            torch.autograd.grad(want, exact, upstream.double()),
        )
        for pair in zip(*grads, strict=True):
            assert_near(*pair, dtype)


def test_attention_passes_a_nan_on_but_not_to_earlier_queries_scores(instruction_set):
    qkv = torch.randn(40, 24)
    qkv[21, 8] = torch.nan  # a key
    out = cpu().attention(qkv, None, Heads(1, 1, 8), Pattern(1, None, causal=True))
    assert out.isnan().all(dim=1).tolist() == [False] * 21 + [True] * 19


@pytest.mark.parametrize("qkv", [torch.zeros(6, 23), torch.zeros(7, 24), torch.zeros(24, 6).t()])
def test_attention_refuses_rows_that_its_kernel_would_overrun(qkv):
    with pytest.raises(ValueError, match="attention needs contiguous"):
        cpu().attention(qkv, None, Heads(1, 1, 8), Pattern(2, None, causal=True))


def own_gemms(x, grad, weight, bias):
    """The output, and the gradients of x, the weight and the bias. The last two are added to ones."""
    gemms, totals = OwnGemms(cpu().kernels), [torch.ones_like(each, dtype=F32) for each in (weight, bias)]
    gemms.add_gradients(grad, x, totals[0], totals[1] if weight.is_contiguous() else None)
    return gemms.output(x, weight, bias), gemms.input_gradient(grad, weight, x.dtype), *totals


def random_gemm(seed, dtype, by_columns):
    """The sizes lie on both sides of each tile's edge."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    tokens, inputs, outputs = pick([1, 7, 50, 129, 1031]), pick([16, 48, 256, 592]), pick([16, 80, 192, 528])
    weight = torch.randn(inputs, outputs).t() if by_columns else torch.randn(outputs, inputs)
    drawn = torch.randn(tokens, inputs), torch.randn(tokens, outputs), weight, torch.randn(outputs)
    return [tensor.to(dtype) for tensor in drawn]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("by_columns", [False, True])
def test_own_gemms_match_float64_on_random_shapes(by_columns, dtype, instruction_set):
    for seed in range(40):
        given = random_gemm(seed, dtype, by_columns)
        x, grad, weight, bias = (tensor.double() for tensor in given)
        out, grad_x, grad_weight, grad_bias = own_gemms(*given)
        assert_near(out, F.linear(x, weight, bias), dtype)
        assert_near(grad_x, grad @ weight, dtype)
        assert_near(grad_weight, 1 + grad.t() @ x, F32)
        assert_near(grad_bias, 1 + grad.sum(0) * (not by_columns), F32)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_no_bit_of_a_gemm_depends_on_the_thread_count(dtype):
    original, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append([own_gemms(*random_gemm(seed, dtype, seed % 2)) for seed in range(12)])
    finally:
        torch.set_num_threads(original)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "dtype", "kernels", "expected"),
    [
        ((64, 256), F32, "native", OwnGemms),
        ((64, 256), BF16, "native", OwnGemms),
        ((64, 256), F32, "torch", gemm.Gemms),
        ((64, 250), BF16, "native", gemm.Gemms),
        ((64, 8192), BF16, "native", gemm.Gemms),
        ((64, 256), torch.float64, "native", gemm.Gemms),
    ],
)
def test_pytorch_multiplies_what_our_kernel_does_not_suit(shape, dtype, kernels, expected):
    assert type(cpu(kernels).gemms(torch.empty(shape, dtype=dtype))) is expected


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("instructions", "amx", "is_ours"),
    [
        ("avx512_bf16", False, True),
        ("avx512_bf16", True, False),
        ("avx512", False, False),
        ("avx2", False, False),
    ],
)
def test_the_processor_decides_who_multiplies_a_wide_layer(instructions, amx, is_ours, dtype, monkeypatch):
    backend = cpu()
    monkeypatch.setattr(native.extension(), "instruction_sets", lambda: [instructions])
    monkeypatch.setattr(compat, "cpu_has_amx", lambda: amx)
    monkeypatch.setattr(cpu_gemm, "_most_own_weights", cpu_gemm._most_own_weights.__wrapped__)
    assert isinstance(backend.gemms(torch.empty(512, 2048, dtype=dtype)), OwnGemms) == is_ours


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bf16_gemms_add_up_in_fp32(has_instructions, monkeypatch):
    monkeypatch.setattr(gemm, "_cpu_multiplies_bf16", lambda: has_instructions)
    torch.manual_seed(0)
    a, b, bias = torch.randn(9, 300).to(BF16), torch.randn(300, 7).to(BF16), torch.randn(7).to(BF16)
    want, total = a.double() @ b.double(), torch.full((9, 7), 1e4)
    assert_near(gemm.Gemms().output(a, b.t(), bias), want + bias, BF16)
    gemm.Gemms().add_gradients(a.t(), b, total, None)
    assert_near((total - 1e4).to(BF16), want, BF16)
