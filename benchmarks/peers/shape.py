"""What all contenders train."""

from typing import NamedTuple

VOCABULARY, RATE = 259, 1e-4


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    batch: int
    length: int


SHAPES = {
    "deep": Shape(200, 64, 4, 4, 128),
    "wide": Shape(24, 512, 8, 2, 512),
    "1b": Shape(128, 768, 12, 2, 2048),
}
