"""A part's eager pass on random operands, which warms its kernels up, and which replays must then match."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megadeep.graphs.part import Part
from megadeep.graphs.slot import Slot
from megadeep.ops.deferral import catch_up

# Of a tensor's norm. Attention's backward pass sums in any order, and each layer rounds the difference anew.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_NEGLIGIBLE = 1e-3  # of the largest gradient: one that should be zero is nothing but rounding


class Trial:
    """An eager pass on random operands, against which the captured graphs are checked.

    It adds to the parameters' gradients, which the caller must clear. Tensor ranks run it together.
    """

    def __init__(self, part: Part) -> None:
        self.part, (self.operands, self.gradient) = part, part.sample(seed=0)
        with self._apart_from_training():
            output, leaves = part.forward(self.operands)
            output.backward(self.gradient)
        self.expected = [output.detach(), *(leaf.grad for leaf in leaves)]
        self._pooled = [each.clone() for each in part.gradient_pool]  # The rank's other parts share the pool.
        for each in part.gradient_pool:
            each.zero_()

    @torch.no_grad()
    def mismatch(self, slots: list[Slot]) -> str:
        """How the slots' results differ from the eager ones; empty if they do not."""
        gradients, tolerance = self.part.gradients, _TOLERANCES[self.part.stage.runtime.dtype]
        for each, own in zip(self.part.gradient_pool, self._pooled, strict=True):
            each.copy_(own)
        # A copy of the gradients might not fit. The replays must bring their negative back to zero.
        for each in gradients.values():
            each.mul_(-len(slots))
        sizes = _norms(list(gradients.values())) if gradients else None
        with self._apart_from_training():  # All are in flight at once.
            outputs = [self._error(0, slot.forward(self.operands)) for slot in slots]
            streams = [
                self._error(number, found)
                for slot in slots
                for number, found in enumerate(slot.backward(self.gradient), start=1)
            ]
        names = ["the output", "the input's gradient", *(f"the gradient of {name}" for name in gradients)]
        errors = [torch.stack(outputs).max().item(), torch.stack(streams).max().item()]
        if sizes is not None:
            left = _norms(list(gradients.values())) / (sizes + _NEGLIGIBLE * sizes.max()).clamp(min=1e-30)
            errors += left.tolist()
        for name, error in zip(names, errors, strict=True):
            if not error <= tolerance:
                return f"in a replay of {self.part}, {name} is off by {error:.2g} of its norm"
        return ""

    def _error(self, number: int, found: Tensor | None) -> Tensor:
        expected = self.expected[number]
        assert found is not None and expected is not None
        return (found - expected).norm() / expected.norm().clamp(min=1e-30)

    @contextmanager
    def _apart_from_training(self) -> Iterator[None]:
        """Runs passes without reducing any bucket. Deferred weight gradients are computed at the end."""
        with self.part.watched_by(None):
            if self.part.defers_weights:
                with self.part.stage.deferral.collecting() as deferred:
                    yield
                catch_up(deferred)
            else:
                yield


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([each.norm() for each in tensors])
