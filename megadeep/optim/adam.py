"""AdamW from NVIDIA Apex or from PyTorch. Both keep two moments, and a step count for each group."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from megadeep.ops.apex import apex_runs_on, apex_status

_ELEMENTS_PER_PIECE = 1 << 30  # PyTorch's fused CUDA kernel has 32-bit offsets in 2.8.


class FusedAdamW(Optimizer):
    """PyTorch's fused AdamW, on flat tensors of any length."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            done, (beta1, beta2) = group.get("step", 0), group["betas"]
            options = {key: group[key] for key in ("lr", "eps", "weight_decay")}
            options |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False}
            for param in group["params"]:
                flats = param, param.grad, *adam_moments(self, param)
                params, grads, means, squares = (list(flat.split(_ELEMENTS_PER_PIECE)) for flat in flats)
                steps = [param.new_full((), done) for _ in params]
                adamw(params, grads, means, squares, [], steps, fused=True, **options)
            group["step"] = done + 1


def build_adam(
    param_groups: list[dict[str, Any]],
    device: torch.device | str,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
) -> tuple[Optimizer, str]:
    """The optimizer, and a line that says which it is and why. Only groups with a `weight_decay` decay."""
    usable, reason = apex_status()
    defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0}
    if apex_runs_on(torch.device(device)):
        from apex.optimizers import FusedAdam

        return FusedAdam(param_groups, adam_w_mode=True, **defaults), f"Apex FusedAdam ({reason})"
    if usable:
        reason = f"NVIDIA Apex does not run on {device}"
    return FusedAdamW(param_groups, defaults), f"PyTorch fused AdamW ({reason})"


def adam_moments(optimizer: Optimizer, param: Tensor) -> tuple[Tensor, Tensor]:
    """The live first and second moments of a tensor in `optimizer.param_groups`; zeros before any update."""
    state = optimizer.state[param]
    if not state:
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
    return state["exp_avg"], state["exp_avg_sq"]


def set_adam_step(optimizer: Optimizer, step: int) -> None:
    """Sets the number of updates done so far, on which the bias correction depends."""
    for group in optimizer.param_groups:
        group["step"] = step
