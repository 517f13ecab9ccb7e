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
    x.origin = Origin(recompute, source.detach()), x._version  # type: ignore[attr-defined]


def origin_of(x: Tensor) -> Origin:
    """What to save for `x`, and how to get `x` from that. Most tensors are their own source."""
    origin, version = getattr(x, "origin", (None, None))
    # A user's hook may have changed it in place since.
    return origin if origin is not None and version == x._version else Origin(_itself, x)


def _itself(x: Tensor) -> Tensor:
    return x
