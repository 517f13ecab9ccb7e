"""`megadeep.Optimizer`, the interface of an optimizer."""

from torch import Tensor

from megadeep.config.optimizer import OptimizerConfig


class Optimizer:
    """An optimizer says how a gradient changes a weight. megadeep shards, saves and loads its state.

    Name a subclass in `optimizer.name`. Each rank makes an instance as `Class(config)`, where `config` is the
    `optimizer` section. The class reads its own arguments from `config.options`.

    Attributes:
        state: The names of the tensors that it keeps for each weight. They are fp32, have the weight's
            shape, and start at zero. All that must last from one step to the next belongs there, and
            nothing on `self`.
        whole_matrices: If False, it trains all tensors, and `update` gets flat ranges that are cut anywhere,
            so it must treat each element by itself. If True, `update` gets each matrix of the layers whole,
            as [out, in], and AdamW trains the other tensors.
        config: The `optimizer` section.
    """

    state: tuple[str, ...] = ()
    whole_matrices: bool = False

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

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
        """Changes `weight` and `state` in place. It may overwrite `grad`, and must draw no random numbers.

        All tensors are fp32, contiguous and of one shape. `grad` is the clipped gradient of the whole batch.
        `lr` and `weight_decay` include the schedule and these elements' multipliers. `step` counts their
        updates from 1. If the method has a parameter `eps`, that gets `optimizer.eps` times its multiplier.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, weight, grad, state, *, lr, weight_decay, step)"
        )
