"""What all contenders train."""

from typing import NamedTuple

VOCABULARY, RATE = 259, 1e-4
ACTIVE = 2  # of a mixture's experts


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    batch: int
    length: int
    modern: bool = False  # deep-7b's block: rotary positions, grouped queries, SwiGLU and RMSNorm
    experts: int = 0  # in that block's feed-forward

    @property
    def key_heads(self) -> int:
        return self.heads // 2 if self.modern else self.heads

    @property
    def ffn_hidden(self) -> int:
        if self.experts:
            return ACTIVE * self.expert_width
        return self.hidden * 11 // 4 if self.modern else 4 * self.hidden

    @property
    def expert_width(self) -> int:
        return self.hidden * 3 // 2


SHAPES = {
    "deep": Shape(200, 64, 4, 4, 128),
    "wide": Shape(24, 512, 8, 2, 512),
    "1b": Shape(128, 768, 12, 2, 2048),
    "deep-modern": Shape(200, 64, 4, 4, 128, modern=True),
    "wide-modern": Shape(24, 512, 8, 2, 512, modern=True),
    "7b": Shape(2, 2048, 16, 1, 2048, modern=True),  # two of deep-7b's layers
    "deep-moe": Shape(96, 64, 4, 8, 128, modern=True, experts=16),
    "wide-moe": Shape(6, 512, 8, 4, 512, modern=True, experts=16),
}
