"""The backward pass fetches a layer's first keys while the layer above is still at work."""

import pytest
import torch

from megadeep.config.layout import Layout
from megadeep.model.context import Context
from megadeep.model.runtime import Runtime
from megadeep.ops.attention import Heads
from megadeep.ops.backends import backend_for
from megadeep.parallel.context.keys import AllKeys, WindowOfKeys
from megadeep.parallel.mesh import Mesh
from tests.long_context.test_attention import KERNELS, WIDTH
from tests.model.models import spec_of
from tests.ranks import on_ranks


def _backward_through_three_layers(world, kernel):
    """Returns the order of the fetches and of the work between the layers, with a lookahead and without."""
    device_type, kernels, dtype = KERNELS[kernel]
    device = torch.device("cuda", world.rank) if device_type == "cuda" else torch.device("cpu")
    group, order = Mesh(Layout(context=world.size), world.rank).context_group(), []
    runtime = Runtime(dtype=dtype, backend=backend_for(device, kernels), context_group=group)
    spec = spec_of(48, heads=4, kv_heads=2, head_dim=WIDTH, layers=3, window=4, full_attention_every=2)
    for kind, letter in ((AllKeys, "k"), (WindowOfKeys, "w")):
        kind.fetch = lambda *args, fetch=kind.fetch, letter=letter: (order.append(letter), fetch(*args))[1]
    torch.manual_seed(world.rank)
    leaf, found = torch.randn(group.rows(48), 4 * WIDTH).to(device, dtype).requires_grad_(), []
    for looks_ahead in (True, False):
        tokens = torch.zeros(1, 48, dtype=torch.int64, device=device)
        x, context = leaf, Context.of("decoder", tokens, None, None, spec, runtime)
        for window in (4, None, 4):
            qkv, lookahead = torch.cat([x, x.flip(1)], dim=1), context.lookahead if looks_ahead else None
            qkv.register_hook(lambda grad: order.append(" "))
            x = context.routes[window].attend(qkv, Heads(4, 2, WIDTH), runtime.backend, lookahead)
        order.clear()
        (grad,) = torch.autograd.grad(x.square().sum(), leaf)
        found.append(("".join(order).split(), grad.cpu()))
    assert torch.equal(found[0][1], found[1][1])
    return [fetches for fetches, _ in found]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["own", "FlashAttention"])
def test_the_first_fetch_begins_a_layer_early_and_changes_no_bit(kernel):
    orders = on_ranks(3, _backward_through_three_layers, kernel, device=KERNELS[kernel][0])
    assert orders == [[["wwk", "kw", "w"], ["ww", "kk", "ww"]]] * 3
