"""Train with Lion (Chen et al., 2023), on any layout. From the repository's root:

PYTHONPATH=examples megadeep train tiny optimizer.name=lion:Lion optimizer.lr=2e-3 run.dir=runs/lion \\
    optimizer.options.beta2=0.98 parallel.data=2
"""

from torch import Tensor

import megadeep


class Lion(megadeep.Optimizer):
    """Each weight moves by the learning rate, against the sign of a mix of its gradient and its momentum."""

    state = ("momentum",)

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
        beta1, beta2 = self.config.options.get("beta1", 0.9), self.config.options.get("beta2", 0.99)
        direction = state["momentum"].lerp(grad, 1 - beta1).sign_()
        weight.mul_(1 - lr * weight_decay).sub_(direction, alpha=lr)
        state["momentum"].lerp_(grad, 1 - beta2)
