"""Selective recomputation: a tensor can say how to compute it again, so that a GEMM need not save it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Origin(NamedTuple):
    """`recompute(source)` gives a tensor again, during a backward pass."""

    recompute: Callable[[Tensor], Tensor]
    source: Tensor


def set_origin(x: Tensor, recompute: Callable[[Tensor], Tensor], source: Tensor) -> None:
    """Lets the linear layers that read `x` save `source` in its place. No view or copy of `x` inherits it."""
    x.origin = Origin(recompute, source.detach())  # type: ignore[attr-defined]


def origin_of(x: Tensor) -> Origin:
    """What to save for `x`, and how to get `x` from that. Most tensors are their own source."""
    return getattr(x, "origin", None) or Origin(_itself, x)


def _itself(x: Tensor) -> Tensor:
    return x
