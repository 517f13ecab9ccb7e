"""How much of a large tensor to work on at a time."""

from torch import Tensor


def elements_at_once(like: Tensor, bytes_each: int) -> int:
    """Few enough that the temporaries stay in a CPU's cache, or enough to keep a GPU busy."""
    return (1 << 20) // bytes_each if like.is_cpu else 1 << 24
