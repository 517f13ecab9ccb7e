"""Reads Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando SE, MIT licence).

https://github.com/zalandoresearch/fashion-mnist
"""

import gzip
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
IMAGE_SIDE = 28


class Split(NamedTuple):
    images: Tensor  # uint8, [count, 28, 28]
    labels: Tensor  # int64, [count]


def load(folder: Path) -> tuple[Split, Split]:
    """The training set and the test set."""
    return _read_split(folder, "train"), _read_split(folder, "t10k")


def _read_split(folder: Path, name: str) -> Split:
    images = _read_idx(folder / f"{name}-images-idx3-ubyte.gz", dimensions=3)
    labels = _read_idx(folder / f"{name}-labels-idx1-ubyte.gz", dimensions=1)
    return Split(images, labels.long())


def _read_idx(path: Path, dimensions: int) -> Tensor:
    """An idx file holds 4 bytes of magic, a big-endian size per dimension, and the values."""
    if not path.is_file():
        sys.exit(f"{path} is missing: run `apt-get install dataset-fashion-mnist`, or pass --data FOLDER")
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"{path} is not a readable gzipped idx file: {error}")
