"""Users' residual rules, sound and unsound."""

import torch
import torch.nn.functional as F
from torch import nn

import megadeep


class DeepNorm(megadeep.Rule):
    """From the paper, against the public interface alone."""

    def __init__(self, config, index):
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden)

    def forward(self, x, branch):
        return self.norm(self.alpha * x + branch(x))

    @staticmethod
    def constants(depth):
        layers, other = depth.layers, depth.other_layers
        if not other:
            return (2 * layers) ** 0.25, (8 * layers) ** -0.25
        if depth.stack == "decoder":
            return (3 * layers) ** 0.25, (12 * layers) ** -0.25
        return 0.81 * (layers**4 * other) ** (1 / 16), 0.87 * (layers**4 * other) ** (-1 / 16)


class PreNorm(DeepNorm):
    stream_norm, input_norm = None, True

    def forward(self, x, branch):
        return x + branch(self.norm(x))

    @staticmethod
    def constants(depth):
        return 1, 1


class Streams(megadeep.Rule):
    """Three streams. Its parameters depend on the index, and it runs each branch of odd index twice."""

    def __init__(self, config, index):
        super().__init__()
        self.read, self.write = nn.Parameter(torch.eye(3)[index % 3].clone()), nn.Parameter(torch.ones(3, 1))
        self.twice = nn.Parameter(torch.tensor(0.1)) if index % 2 else None
        self.spread = nn.Parameter(1 + 0.1 * torch.randn(3, config.hidden)) if index == 0 else None

    def expand(self, embeddings):
        return embeddings[..., None, :] * self.spread

    def forward(self, x, branch):
        out = branch(self.read @ x)
        out = out if self.twice is None else out + self.twice * branch(out)
        return F.rms_norm(2 * x + self.write * out[..., None, :], x.shape[-1:])

    def collapse(self, stream):
        return stream.mean(dim=-2)

    @staticmethod
    def lr_multipliers(depth):
        return {"stream_norms": 0.5}


class Bare(megadeep.Rule):
    """It has no constructor, and an α of its own."""

    alpha = 3.0

    def forward(self, x, branch):
        return F.rms_norm(self.alpha * x + branch(x), x.shape[-1:])


class ReZero(megadeep.Rule):
    stream_norm = None

    def __init__(self, config, index):
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(config.options.get("width", 1)))

    def forward(self, x, branch):
        return x + self.alpha * branch(x)


class Normalising(ReZero):
    def forward(self, x, branch):
        return x + self.alpha * (out := branch(x)) / out.std()


class DropsInTheMiddle(DeepNorm):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.rate = 0.1 * (index == 3)

    def forward(self, x, branch):
        return self.norm(x + F.dropout(branch(x), self.rate))


class WarmsUp(DeepNorm):
    calls = 0

    def forward(self, x, branch):
        self.calls += 1
        return self.norm(x + min(1, self.calls / 1e6) * branch(x))


def _deepnorm_but(name, **members):
    globals()[name] = type(name, (DeepNorm,), members)


_deepnorm_but("Centring", forward=lambda self, x, branch: self.norm(x - x.mean(dim=0) + branch(x)))
_deepnorm_but("Skipping", forward=lambda self, x, branch: self.norm(x + (torch.rand(()) > 0.1) * branch(x)))
_deepnorm_but("InPlace", forward=lambda self, x, branch: self.norm(x.add_(branch(x))))
_deepnorm_but("Halving", forward=lambda self, x, branch: x + branch(x[..., ::2]))
_deepnorm_but("Rounding", forward=lambda self, x, branch: self.norm(x + branch(x)).bfloat16())
_deepnorm_but("Adding", forward=lambda self, x, branch: (megadeep.add_loss("a", x[:, 0]), self.norm(x))[1])
_deepnorm_but("Ragged", expand=lambda self, x: F.pad(x, (0, 1)))
_deepnorm_but(
    "Uncollapsed",
    expand=lambda self, x: torch.stack([x, x], dim=-2),
    forward=lambda self, x, branch: self.norm(x + branch(x[:, 0])[:, None]),
)
_deepnorm_but("Formless", forward=megadeep.Rule.forward)
_deepnorm_but("Unbound", constants=lambda self, depth: (1, 1))
_deepnorm_but("Vanishing", constants=staticmethod(lambda depth: (1, 0)))
_deepnorm_but("Orphan", __init__=lambda self, config, index: None)
_deepnorm_but("Needy", __init__=lambda self, config, index: config.options["gain"])
_deepnorm_but("Branchless", forward=lambda self, x: x)
_deepnorm_but("Misplaced", stream_norm="after")
_deepnorm_but("Indexless", __init__=lambda self, config: None)
_deepnorm_but("Misnamed", lr_multipliers=staticmethod(lambda depth: {"attn.o": 2}))
