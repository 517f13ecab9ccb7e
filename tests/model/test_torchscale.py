"""DeepNorm's authors' code, given our weights, as an oracle for forward and backward."""

import pytest
import torch
from torch import nn

from benchmarks.peers.torchscale_model import Positions, stand_in_for_timm
from tests.engine.comparison import assert_same_gradients
from tests.model.models import ARCHS, PAD, named_gradients, random_inputs, random_model

pytestmark = pytest.mark.slow

RENAMES = {
    "self_attn_layer_norm": "attn_norm",
    "encoder_attn_layer_norm": "cross_norm",
    "final_layer_norm": "ffn_norm",
    "layernorm_embedding": "embed_norm",
    "embed_positions": "positions",
    "self_attn": "attn",
    "encoder_attn": "cross",
    "_proj": "",
    "fc1": "up",
    "fc2": "down",
}


@pytest.fixture
def build_theirs():
    pytest.importorskip("fairscale")
    stand_in_for_timm()
    architecture = pytest.importorskip("torchscale.architecture.config")
    from torchscale.architecture.decoder import Decoder
    from torchscale.architecture.encoder import Encoder

    def build(config):
        paired = config.arch == "encoder-decoder"
        layers = {"encoder": config.encoder_layers or config.layers, "decoder": config.layers}
        sizes = {
            "embed_dim": config.hidden,
            "ffn_embed_dim": 4 * config.hidden,
            "attention_heads": config.heads,
        }
        arguments = architecture.EncoderDecoderConfig(
            **{
                f"{stack}_{key}": value
                for stack in layers
                for key, value in (sizes | {"layers": layers[stack]}).items()
            },
            deepnorm=True,
            layernorm_embedding=config.arch != "decoder",
        )
        tokens = nn.Embedding(37, config.hidden)
        stacks = {"encoder": Encoder, "decoder": Decoder}
        return nn.ModuleDict(
            {
                stack: stacks[stack](
                    arguments, tokens, Positions(9, config.hidden), is_encoder_decoder=paired
                )
                for stack in config.arch.split("-")
            }
        ).double()

    return build


def our_name(name):
    for theirs, ours in RENAMES.items():
        name = name.replace(theirs, ours)
    return "embed.tokens.weight" if "embed_tokens" in name else name


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("arch", ARCHS)
def test_deepnorm_matches_torchscale(build_theirs, arch):
    ours, inputs = random_model(arch=arch), random_inputs(arch)
    theirs = build_theirs(ours.spec.config)
    weights = {our_name(name): parameter for name, parameter in theirs.named_parameters()}
    assert weights.keys() == ours.named_weights().keys()
    for name, value in ours.named_weights().items():
        weights[name].data.copy_(value)

    encoded = None
    if arch != "decoder":
        encoded = theirs["encoder"](inputs[0], encoder_padding_mask=inputs[0] == PAD, features_only=True)
    if arch == "encoder":
        features = encoded["encoder_out"]
    else:
        features = theirs["decoder"](inputs[-1], encoder_out=encoded, features_only=True)[0]
    real = inputs[-1] != PAD
    found, want = ours(*inputs)[real], (features @ weights["embed.tokens.weight"].T)[real]

    torch.testing.assert_close(found.double(), want, rtol=1e-4, atol=1e-4)
    upstream = torch.randn(want.shape, generator=torch.Generator().manual_seed(2))
    found.backward(upstream)
    want.backward(upstream.double())
    assert_same_gradients(named_gradients(ours), {name: w.grad for name, w in weights.items()}, 1e-4)
