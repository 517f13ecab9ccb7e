"""Attention by itself, on context ranks and in each form of pattern, against a float64 mask."""

import random
from dataclasses import replace

import pytest
import torch

from megadeep.config.layout import Layout
from megadeep.description.context import SplitAttention
from megadeep.model.context import Context
from megadeep.model.runtime import Runtime
from megadeep.ops.attention import Heads
from megadeep.ops.backends import backend_for
from megadeep.parallel.context import balance
from megadeep.parallel.context.balance import Form, Sight, keys_route
from megadeep.parallel.context.group import ContextGroup
from megadeep.parallel.mesh import Mesh
from tests.model.models import END, PAD, spec_of
from tests.ranks import on_ranks

WIDTH = 8
KERNELS = {
    "own": ("cpu", "native", torch.float32),
    "own in bf16": ("cpu", "native", torch.bfloat16),
    "PyTorch's": ("cpu", "torch", torch.float32),
    "FlashAttention": ("cuda", "native", torch.bfloat16),
    "memory-efficient": ("cuda", "native", torch.float32),
}


def draw_case(seed):
    generator, pick = torch.Generator().manual_seed(seed), random.Random(seed).choice
    heads, kv_heads = pick([(1, 1), (2, 1), (5, 5), (6, 2), (6, 3), (10, 5), (12, 1), (12, 12), (9, 9)])
    length, arch = pick([1, 2, 7, 33, 64, 101, 300]), pick(["decoder", "decoder", "encoder"])
    settings = {"arch": arch, "heads": heads, "kv_heads": kv_heads, "head_dim": WIDTH, "layers": 1}
    settings["attend_across_documents"] = pick([True, False])
    settings["window"] = pick([None, None, 1, 3, 4, 12, 40]) if arch == "decoder" else None
    tokens = torch.randint(END, (pick([1, 1, 2, 3]), length), generator=generator)
    tokens[torch.rand(tokens.shape, generator=generator) < pick([0, 0.02, 0.3])] = END
    if arch == "encoder" and pick([True, False]):
        tokens[-1, pick([0, length // 2]) :] = PAD
    widths = (heads + 2 * kv_heads) * WIDTH, heads * WIDTH
    qkv, upstream = (torch.randn(tokens.numel(), width, generator=generator).bfloat16() for width in widths)
    return spec_of(length, **settings), tokens, qkv, upstream


def by_the_formula(spec, tokens, qkv, upstream):
    """The output and the gradient, side by side."""
    config, places = spec.config, torch.arange(tokens.shape[1])
    behind, ends = places[:, None] - places, (tokens == END).long()
    if config.arch == "decoder":
        visible, documents = (behind >= 0) & (behind < (config.window or len(places))), ends.cumsum(1)
    else:
        real, documents = tokens != PAD, ends.cumsum(1) - ends
        visible = (real | ~real.any(1, keepdim=True))[:, None]
    if not config.attend_across_documents:
        visible = (visible & (documents[:, :, None] == documents[:, None])) | (behind == 0)
    leaf = qkv.double().requires_grad_()
    by_head = leaf.view(*tokens.shape, -1, WIDTH).transpose(1, 2)
    q, k, v = by_head.split([config.heads, config.key_heads, config.key_heads], dim=1)
    k, v = (x.repeat_interleave(config.heads // config.key_heads, dim=1) for x in (k, v))
    scores = (q @ k.mT / WIDTH**0.5).masked_fill(~visible.unsqueeze(-3), -torch.inf)
    out = (scores.softmax(-1) @ v).transpose(1, 2).reshape(upstream.shape)
    return torch.cat([out.detach(), *torch.autograd.grad(out, leaf, upstream.double())], dim=1)


def _compare(world, kernel, seeds):
    """Returns the transports, or the forms of pattern, that the cases have used."""
    device_type, kernels, dtype = KERNELS[kernel]
    device = torch.device("cuda", world.rank) if device_type == "cuda" else torch.device("cpu")
    shared, used = Mesh(Layout(context=world.size), world.rank).context_group(), set()
    for seed in seeds:
        (spec, tokens, qkv, upstream), group = draw_case(seed), replace(shared, routes={})
        config, runtime = spec.config, Runtime(dtype=dtype, backend=backend_for(device, kernels))
        runtime = replace(runtime, context_group=group)
        context = Context.of(config.arch, tokens.to(device), None, None, spec, runtime)
        rows = group.held(torch.arange(tokens.numel()), -1)
        leaf, grad = ((x[rows] * (rows >= 0)[:, None]).to(device, dtype) for x in (qkv, upstream))
        heads, given = Heads(config.heads, config.key_heads, WIDTH), leaf.requires_grad_().clone()
        if context.routes:
            out = (route := context.routes[config.window]).attend(given, heads, runtime.backend)
            used.add(route.split.transport)
        else:
            pattern = context.patterns[config.window]
            out = runtime.backend.self_attention(given, heads, pattern, None, None)
            used |= {name for name in ("mask", "offsets", "spans") if getattr(pattern, name) is not None}
            used |= {"tiles"} if pattern.tiles else set()
        found = torch.cat([out.detach(), *torch.autograd.grad(out, leaf, grad)], dim=1).cpu().double()
        want = by_the_formula(spec, tokens, qkv, upstream)
        # bf16 has 8 bits, and a gradient's terms are as large as the largest one.
        bound = (1e-5 if dtype == torch.float32 else 2**-6) * max(1, want.abs().max())
        assert found.isfinite().all(), seed
        assert ((found - want[rows])[rows >= 0].abs() <= bound).all(), seed
        assert not found[rows < 0, upstream.shape[1] :].any(), seed
    return used


@pytest.mark.parametrize(
    "kernel, forms",
    [
        ("own", {"spans", "mask"}),
        ("own in bf16", {"spans", "mask"}),
        ("PyTorch's", {"tiles", "mask"}),
        pytest.param("FlashAttention", {"offsets", "mask"}, marks=pytest.mark.slow),
        pytest.param("memory-efficient", {"tiles", "mask"}, marks=pytest.mark.slow),
    ],
)
def test_windows_and_documents_equal_a_float64_mask(kernel, forms):
    assert on_ranks(1, _compare, kernel, range(60), device=KERNELS[kernel][0]) == [forms]


def test_three_context_ranks_equal_a_float64_mask():
    assert on_ranks(3, _compare, "own", range(40)) == [{"heads", "keys", "window"}] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_transport_and_kernel_equals_a_float64_mask(kernel, ranks):
    used = on_ranks(ranks, _compare, kernel, range(100 * ranks, 100 * ranks + 60), device=KERNELS[kernel][0])
    assert used == [{"heads", "keys", "window"}] * ranks


def _compare_in_small_tiles(world, kernel):
    balance._MOST_DOCUMENTS_OF_A_TILE = 3
    return _compare(world, kernel, range(40))


@pytest.mark.parametrize("kernel", ["own", pytest.param("FlashAttention", marks=pytest.mark.slow)])
def test_documents_in_several_tiles_equal_a_float64_mask(kernel):
    used = on_ranks(3, _compare_in_small_tiles, kernel, device=KERNELS[kernel][0])
    assert used == [{"heads", "keys", "window"}] * 3


@pytest.mark.parametrize("window", [None, 2])
def test_no_tile_has_more_sequences_than_cuda_can_launch(window):
    rows = 4 * 40_000
    split, bounds = SplitAttention(2, rows, 2 * rows, 1, 1, window), torch.arange(0, 2 * rows + 1, 4)
    form = Form("offsets", torch.bfloat16, torch.device("cpu"))
    tiles = keys_route(ContextGroup(1, 2), split, Sight(bounds, True, window), form).tiles
    assert max(len(tile.pattern.offsets.queries) - 1 for tile in tiles) == 65_535
    assert sum(int(tile.pattern.offsets.queries[-1]) for tile in tiles) == tiles[-1].queries.stop == rows


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_share_the_causal_scores_evenly_however_the_documents_lie(seed):
    generator = random.Random(seed)
    ranks, count = generator.choice([2, 3, 4, 8]), generator.choice([0, 1, 3, 30])
    group = ContextGroup(size=ranks)
    rows = group.rows(16384)
    bounds = torch.tensor([0, *sorted(generator.sample(range(1, ranks * rows), count)), ranks * rows])
    split, sight = SplitAttention(ranks, rows, ranks * rows, 1, 1, None), Sight(bounds, True, None)
    scores = []
    for rank in range(ranks):
        route = keys_route(replace(group, rank=rank), split, sight, Form("spans", None, torch.device("cpu")))
        assert route.tiles[-1].queries.stop == rows
        scores.append(sum(int(tile.pattern.spans.diff().sum()) for tile in route.tiles))
    assert sum(scores) == (bounds.diff() * (bounds.diff() + 1) // 2).sum()
    assert max(scores) < 1.02 * min(scores)


@pytest.mark.parametrize(
    "ranks, heads, window, transport",
    [
        (4, (16, 8), None, "heads"),
        (16, (16, 8), None, "heads"),
        (32, (16, 8), None, "keys"),
        (3, (16, 8), None, "keys"),
        (32, (16, 8), 4096, "window"),
        (2, (16, 8), 4096, "window"),
        (16, (16, 16), 16384, "heads"),
        (32, (16, 8), 65536, "keys"),
    ],
)
def test_the_transport_with_the_least_traffic_is_chosen(ranks, heads, window, transport):
    assert SplitAttention(ranks, 131072 // ranks, 131072, *heads, window).transport == transport
