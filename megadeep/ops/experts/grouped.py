"""The three GEMMs of all of a rank's experts, outside autograd."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from megadeep.ops import compat
from megadeep.ops.experts.routing import Routing
from megadeep.ops.gemm import Gemms


class Groups:
    """How rows that are sorted by expert divide among the experts. An expert may have none."""

    def __init__(self, ends: Tensor, on_host: Sequence[int] | None = None) -> None:
        """`ends` is int32, [experts]. `on_host` has the same numbers, if the host knows them already."""
        self.ends, self._on_host = ends, on_host

    @cached_property
    def bounds(self) -> list[int]:
        """0, and then the ends. On a GPU, the host may have to wait for them."""
        return [0, *(self.ends.tolist() if self._on_host is None else self._on_host)]

    def __iter__(self) -> Iterator[tuple[int, slice]]:
        """Yields each expert that has rows, with those."""
        return (
            (number, slice(*span)) for number, span in enumerate(pairwise(self.bounds)) if span[0] < span[1]
        )

    def one_hot(self, like: Tensor) -> Tensor:
        """[rows, experts], which a GEMM turns into each row's bias, or into the sums of their gradients."""
        before_end = torch.arange(len(like), device=like.device)[:, None] < self.ends
        return before_end.diff(dim=1, prepend=before_end.new_zeros(len(like), 1)).to(like.dtype)


class GroupedGemms:
    """One expert at a time, on any device. The host must know the groups.

    A weight is [experts, out, in], each stored by rows or by columns. Its gradient is fp32, and stored alike.
    """

    def __init__(self, gemms: Gemms) -> None:
        self.gemms = gemms

    def output(self, x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        """[rows, in] to [rows, out]."""
        return self._multiply(x, weight.mT, groups)

    def input_gradient(self, grad: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        return self._multiply(grad, weight, groups)

    def add_gradients(self, grad: Tensor, x: Tensor, of_weight: Tensor, groups: Groups) -> None:
        for number, rows in groups:
            self.gemms.add_gradients(grad[rows], x[rows], of_weight[number], None)

    def _multiply(self, a: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        left, right = self.gemms.operand(a), self.gemms.operand(weight)
        out = self.gemms.empty(left, (len(a), weight.shape[2]))
        for number, rows in groups:
            torch.mm(left[rows], right[number], out=out[rows])
        return out.to(a.dtype)


def stored_by_rows(of_weight: Tensor, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A contiguous view of the gradient, and the `left` and `right` whose `left.T @ right` it gains."""
    return (of_weight, grad, x) if of_weight.is_contiguous() else (of_weight.mT, x, grad)


class OneKernelGemms(GroupedGemms):
    """PyTorch's grouped GEMM, which reads the groups on the GPU, where `compat.why_no_grouped_mm` allows it.

    The rows are contiguous. Only then does it take groups of any size, and empty ones.
    """

    def __init__(self, routing: Routing) -> None:
        self.routing = routing

    def add_gradients(self, grad: Tensor, x: Tensor, of_weight: Tensor, groups: Groups) -> None:
        """The GEMM gives only bf16, and on some GPUs it leaves the result of an empty group unwritten."""
        if len(x):
            total, left, right = stored_by_rows(of_weight, grad, x)
            self.routing.add_used(total, compat.grouped_mm(left.t(), right, groups.ends), groups.ends)

    def _multiply(self, a: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        return compat.grouped_mm(a, weight, groups.ends) if len(a) else a.new_empty(0, weight.shape[2])
