"""`megadeep.add_loss`: terms that a user's layer adds to the loss.

A term's gradient enters the backward pass at the layer's output, so no term travels between stages.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.errors import UserError

Terms = list[tuple[str, Tensor]]


class _Running(threading.local):
    terms: Terms | None = None  # of the user's layer that this thread is inside of


_running = _Running()


def add_loss(name: str, values: Tensor) -> None:
    """Adds a term to the training loss. Call it in the `forward` of your own attention or feed-forward.

    `values` has one value for each sequence of the layer's input, with any weight already applied. Their mean
    over the whole batch, summed over the layers, joins the loss, and is logged as `loss/NAME`. Evaluation
    leaves it out, and so does a module that runs outside megadeep.
    """
    if _running.terms is not None:
        _running.terms.append((name, values))


def with_terms(run: Callable[[], Any]) -> tuple[Any, Terms]:
    """The result of `run`, and what it gave to `add_loss`."""
    terms: Terms = []
    _running.terms = terms
    try:
        return run(), terms
    finally:
        _running.terms = None


def check_terms(terms: Terms, sequences: int, owner: object) -> None:
    for name, values in terms:
        if not isinstance(name, str) or not name:
            raise UserError(f"{owner} gives add_loss the name {name!r}; it must be a text, such as 'balance'")
        if not isinstance(values, Tensor) or values.shape != (sequences,):
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise UserError(
                f"{owner} must give add_loss({name!r}, ...) one value for each of its {sequences} sequences, "
                f"not {found}; a value for the whole micro-batch would depend on the layout"
            )


class AddedLosses(NamedTuple):
    """Where a step's terms go. The tensors stay the same for a whole run, as CUDA graphs need."""

    names: tuple[str, ...]
    sums: Tensor  # float64, for each name
    weight: Tensor  # the gradient of each value

    def uncounted(self) -> "AddedLosses":
        """With the same gradients, but sums that nothing reads."""
        return self._replace(sums=torch.zeros_like(self.sums))

    def attach(self, output: Tensor, terms: Terms, logged: float, trained: float, owner: object) -> Tensor:
        """A layer's `output`, whose backward pass now also starts from the terms.

        Several tensor ranks compute the same terms, so each has a share of the sums and of the gradient.
        """
        for name, values in terms:
            if name not in self.names:
                raise UserError(
                    f"{owner} adds the loss {name!r}, which it did not in its trial before the run"
                )
            total = values.float().sum()
            self.sums[self.names.index(name)].add_(total.detach(), alpha=logged)
            output = _WithLoss.apply(output, total * trained, self.weight)
        return output


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.weight, None
