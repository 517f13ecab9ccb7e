"""Muon: Nesterov momentum, orthogonalised for each whole logical matrix (Jordan et al., 2024).

Only the orthogonalisation needs whole matrices. The rest is element by element, so the momentum and the
master weights are sharded as AdamW's are.
"""

import math

import torch
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.ops.chunks import elements_at_once
from megadeep.optim.exchange import MatrixExchange
from megadeep.optim.interface import Optimizer
from megadeep.optim.runs import HyperparametersOf, runs_alike
from megadeep.optim.scaling import Hyperparameters
from megadeep.optim.traits import BUILT_IN

NEWTON_SCHULZ_STEPS = 5
_QUINTIC = 3.4445, -4.7750, 2.0315
_UPDATE_RMS = 0.2  # about AdamW's, so that one learning rate suits both (Liu et al., 2025)
# Deep models have tiny gradients. Below this norm, the squares that make it up may have underflowed.
_LEAST_NORM = 1e-15


class Muon(Optimizer):
    """What `optimizer.name=muon` computes for a matrix. Subclass it to try a variant."""

    state = BUILT_IN["muon"].state
    whole_matrices = True

    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        state: dict[str, Tensor],
        *,
        lr: float,
        weight_decay: float,
        step: int,
    ) -> None:
        momentum = self.config.momentum
        direction = grad.lerp_(state["momentum"].lerp_(grad, 1 - momentum), momentum)
        orthogonalise_(direction.unsqueeze(0))
        scale = _UPDATE_RMS * math.sqrt(max(weight.shape))
        weight.mul_(1 - lr * weight_decay).sub_(direction, alpha=lr * scale)


class ShardedMuon:
    """The fast path of `Muon`: only the direction travels, in the GEMMs' dtype. It is collective."""

    def __init__(self, exchange: MatrixExchange, of: HyperparametersOf, momentum: float) -> None:
        def with_shape(tensor: TensorSpec) -> Hyperparameters:
            """Adjusts the rate for a matrix's shape, but not its decay.

            An orthogonal matrix has an RMS of 1/√(longer side).
            """
            own, scale = of(tensor), _UPDATE_RMS * math.sqrt(max(tensor.shape))
            return Hyperparameters(own.lr_multiplier * scale, 0.0, own.weight_decay / scale)

        self.groups, self.momentum, self.exchange = (
            runs_alike(exchange.memory, with_shape),
            momentum,
            exchange,
        )
        self.flats = [(held.own_gradients, held.owned.state["momentum"]) for held in exchange.memory]

    def update(self, lr: float, number: int) -> None:
        """The gradients' memory holds the direction, and then the update."""
        for gradient, average in self.flats:
            average.lerp_(gradient, 1 - self.momentum)
            gradient.lerp_(average, self.momentum)
        self.exchange.transform_gradients(orthogonalise_)
        for (multiplier, _, weight_decay, _), runs in self.groups.items():
            if weight_decay:
                torch._foreach_mul_(runs["weight"], 1 - lr * multiplier * weight_decay)
            torch._foreach_add_(runs["weight"], runs["gradient"], alpha=-lr * multiplier)


def orthogonalise_(matrices: Tensor) -> None:
    """Moves the singular values of each of [count, rows, columns] near 1, in place and in their dtype."""
    a, b, c = _QUINTIC
    _, rows, columns = matrices.shape
    for batch in matrices.split(max(1, elements_at_once(matrices, 8) // (rows * columns))):
        norms = torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x = batch.div_(norms.clamp_(min=_LEAST_NORM))
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT if rows <= columns else x.mT @ x  # of the shorter side
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, *((polynomial, x) if rows <= columns else (x, polynomial)), beta=a)
        batch.copy_(x)
