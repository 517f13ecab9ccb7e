"""The op in plain PyTorch: its definition, its fallback and the self-check's reference."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.ops.dropout import Dropout
from megadeep.ops.fused_norm.formulas import dropped_branch
from megadeep.ops.norm import normalize, widen


class Mixing(NamedTuple):
    """How a sublayer reads the streams, or how it writes to them. Without a weight, that has no norm."""

    shares: Tensor  # [streams]
    weight: Tensor | None  # [hidden] in a read, and [streams × hidden] in a write
    bias: Tensor | None


class Write(NamedTuple):
    """A sublayer's output, and how it joins the streams."""

    mixing: Mixing
    branch: Tensor  # [tokens, hidden]
    branch_bias: Tensor | None = None
    dropout: Dropout | None = None


class StreamSettings(NamedTuple):
    rms: bool
    alpha: float
    eps: float
    dtype: torch.dtype  # of the GEMMs


class Trail(NamedTuple):
    """What the kernels' backward passes recompute a layer's streams from. Only the kernels make one."""

    entered: Tensor  # the streams at the layer's start, in the GEMMs' dtype
    writes: tuple[tuple[Mixing, Tensor, Tensor | None], ...]  # since then: each one's update and statistics


class Mixed(NamedTuple):
    streams: Tensor  # [tokens, streams, hidden]
    read: Tensor | None  # [tokens, hidden]
    trail: Trail | None = None  # for the layer's next call


def mix_streams(x: Tensor, write: Write | None, read: Mixing | None, settings: StreamSettings) -> Mixed:
    """Writes to the streams `x`, and then reads them."""
    rms, alpha, eps, _ = settings
    if write is not None:
        (shares, weight, bias), update = write.mixing, dropped_branch(*write[1:])
        total = alpha * widen(x) + shares[:, None] * update[:, None]
        x = (total if weight is None else normalize_each(total, weight, bias, eps, rms)).to(x.dtype)
    if read is None:
        return Mixed(x, None)
    total = (read.shares[:, None] * x).sum(dim=1)
    return Mixed(x, total if read.weight is None else normalize(total, read.weight, read.bias, eps, rms))


def normalize_each(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    """A norm on each stream of [tokens, streams, hidden], with that stream's own part of weight and bias."""
    x = (F.rms_norm if rms else F.layer_norm)(x, x.shape[-1:], eps=eps) * weight.view(x.shape[1:])
    return x if bias is None else x + bias.view(x.shape[1:])
