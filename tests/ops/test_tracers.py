"""Tools that watch PyTorch's operators must not lose the kernels' work."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from megadeep import ops


def fused(x):
    return ops.residual_norm(x, x.sin(), torch.ones(8), None, 2.0)


def plain(x):
    return F.layer_norm(2 * x + x.sin(), (8,))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "make_fx"])
def test_a_traced_call_computes_the_op(trace, grad):
    example, other = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close(trace(fused, example)(other), plain(other))


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_keeps_its_tangent():
    x, tangent = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), forward_ad.dual_level():
        found, want = (forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent))) for f in (fused, plain))
    torch.testing.assert_close(tuple(found), tuple(want))
