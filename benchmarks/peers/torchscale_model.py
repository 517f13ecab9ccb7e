"""The decoder of DeepNorm's authors."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers.shape import VOCABULARY, Shape


class Positions(nn.Embedding):
    def forward(self, tokens: Tensor, **unused: Any) -> Tensor:
        return self.weight[: tokens.shape[1]]


def stand_in_for_timm() -> None:
    """torchscale imports it only for stochastic depth."""
    if find_spec("timm") is None:
        sys.modules["timm.models.layers"] = SimpleNamespace(drop_path=None)


class Decoder(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        stand_in_for_timm()
        from torchscale.architecture import config, decoder

        settings = config.DecoderConfig(
            decoder_embed_dim=shape.hidden,
            decoder_attention_heads=shape.heads,
            decoder_ffn_embed_dim=4 * shape.hidden,
            decoder_layers=shape.layers,
            vocab_size=VOCABULARY,
            share_decoder_input_output_embed=True,
            deepnorm=True,
        )
        tables = nn.Embedding(VOCABULARY, shape.hidden), Positions(shape.length, shape.hidden)
        for table in tables:
            nn.init.normal_(table.weight, std=1 / shape.hidden)
        self.decoder, self.dtype = decoder.Decoder(settings, *tables), dtype

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.decoder(tokens)[0]
