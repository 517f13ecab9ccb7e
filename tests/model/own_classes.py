"""Users' layers, sound and unsound."""

import random
import sys
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import nn

import megadeep

sys.path.append(str(Path(__file__).parents[2] / "examples"))
Lion, TokenWeighted = resolve_name("lion:Lion"), resolve_name("weighted_loss:TokenWeighted")
GatedAttention = resolve_name("own_layers:GatedAttention")
ConvFeedForward = resolve_name("own_layers:ConvFeedForward")
Gated, Sparse = resolve_name("gated_rule:Gated"), resolve_name("sparse_layer:Sparse")


class Plain(nn.Sequential):
    def __init__(self, config):
        super().__init__(nn.Linear(config.hidden, 20), nn.Tanh(), nn.Linear(20, config.hidden))


class Awkward(nn.Module):
    """Parameters of 0 to 3 dimensions, one under two names, one frozen and one empty; a random buffer."""

    def __init__(self, config):
        super().__init__()
        self.up, self.again = nn.Linear(config.hidden, config.hidden), nn.Linear(config.hidden, config.hidden)
        self.again.weight = self.up.weight
        self.cube = nn.Parameter(torch.empty(2, config.hidden, config.hidden).uniform_(-0.1, 0.1))
        self.scale, self.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0))
        self.frozen = nn.Parameter(torch.randn(1, config.hidden), requires_grad=False)
        self.register_buffer("signs", torch.randn(config.hidden).sign())

    def forward(self, x):
        x = self.again(self.up(x * self.signs).tanh()) + self.frozen
        return self.scale * torch.einsum("bld,kde->ble", x, self.cube)


def _plain_but(name, built=lambda self: None, run=lambda self, x, out: out):
    def __init__(self, config):
        nn.Module.__init__(self)
        self.inner = Plain(config)
        built(self)

    def forward(self, x):
        return run(self, x, self.inner(x))

    globals()[name] = type(name, (nn.Module,), {"__init__": __init__, "forward": forward})


def _has(name, make):
    return lambda self: setattr(self, name, make())


_COMMON = nn.Parameter(torch.ones(1))
_plain_but("Lazy", _has("late", lambda: nn.LazyLinear(3)))
_plain_but("Double", lambda self: self.double())
_plain_but("Shared", _has("common", lambda: _COMMON))
_plain_but("Unseeded", _has("w", lambda: nn.Parameter(torch.tensor(random.random()))))
_plain_but("Hidden", _has("kept", lambda: [nn.Parameter(torch.ones(1))]), lambda s, x, out: out * s.kept[0])
_plain_but("Late", run=lambda s, x, out: (setattr(s, "w", nn.Parameter(torch.ones(1))), out * s.w)[1])
_plain_but("Running", _has("norm", lambda: nn.BatchNorm1d(9)), lambda s, x, out: s.norm(out))
_plain_but(
    "Counting",
    lambda self: self.register_buffer("calls", torch.zeros(()), persistent=False),
    lambda s, x, out: out + 0 * s.calls.add_(1),
)
_plain_but("Dropping", run=lambda s, x, out: out * (torch.rand(()) > 1e-9))
_plain_but("Fickle", run=lambda s, x, out: out * (1 + 100 * random.random()))
_plain_but("Mixing", run=lambda s, x, out: out - out.mean(dim=0))
_plain_but("Overwriting", run=lambda s, x, out: out + x.relu_())
_plain_but("Narrow", run=lambda s, x, out: out[..., 1:])
_plain_but("Paired", run=lambda s, x, out: (out, None))
_plain_but("Peeking", run=lambda s, x, out: out.flip(1))
_plain_but("Shifting", run=lambda s, x, out: out + nn.functional.pad(x, (0, 0, 1, -1)))
_plain_but("Unused", _has("spare", lambda: nn.Parameter(torch.ones(3))))


class Bare(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(config.hidden))

    def forward(self, x):
        return x @ self.matrix


class SwiGlu(nn.Module):
    """The built-in feed-forward of `recommended`, under names that say nothing but which one is the gate."""

    def __init__(self, config):
        super().__init__()
        self.first = nn.Linear(config.hidden, config.ffn_width, bias=config.bias)
        self.gate = nn.Linear(config.hidden, config.ffn_width, bias=config.bias)
        self.last = nn.Linear(config.ffn_width, config.hidden, bias=config.bias)

    def forward(self, x):
        return self.last(nn.functional.silu(self.gate(x)) * self.first(x))


class Experts(nn.Module):
    """Top-1 routing over stacked weights, with a balance loss for each sequence."""

    def __init__(self, config):
        super().__init__()
        count = config.options.get("experts", 3)
        self.router = nn.Linear(config.hidden, count, bias=False)
        self.a = nn.Parameter(0.2 * torch.randn(count, config.hidden, 20))
        self.b = nn.Parameter(0.2 * torch.randn(count, 20, config.hidden))

    def forward(self, x):
        shares = self.router(x).softmax(dim=-1)
        megadeep.add_loss("balance", shares.mean(dim=1).square().sum(dim=-1))
        (share, chosen), out = shares.max(dim=-1), torch.zeros_like(x)
        for number in range(len(self.a)):
            taken = chosen == number
            out[taken] = (x[taken] @ self.a[number]).tanh() @ self.b[number]
        return out * share[..., None]


class Mixer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.across, self.out = nn.Parameter(torch.eye(64)), nn.Linear(config.hidden, config.hidden)

    def forward(self, x):
        return self.out(self.across.tril() @ x)


def _adding(name, values):
    _plain_but(name, run=lambda self, x, out: (megadeep.add_loss("term", values(out)), out)[1])


_adding("Scalar", lambda out: out.mean())
_adding("Pooled", lambda out: (out - out.mean(dim=0)).square().mean(dim=(1, 2)))
