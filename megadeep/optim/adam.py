"""AdamW from NVIDIA Apex or from PyTorch, with one way to reach the state of either."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from megadeep.ops.apex import apex_runs_on, apex_status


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
    if apex_runs_on(torch.device(device)):
        from apex.optimizers import FusedAdam

        fused = FusedAdam(param_groups, lr=lr, betas=betas, eps=eps, adam_w_mode=True, weight_decay=0.0)
        return fused, f"Apex FusedAdam ({reason})"
    if usable:
        reason = f"NVIDIA Apex does not run on {device}"
    optimizer = torch.optim.AdamW(param_groups, lr=lr, betas=betas, eps=eps, weight_decay=0.0, fused=True)
    return optimizer, f"PyTorch fused AdamW ({reason})"


def adam_moments(optimizer: Optimizer, param: Tensor) -> tuple[Tensor, Tensor]:
    """The live first and second moments of a tensor in `optimizer.param_groups`; zeros before any update."""
    state = optimizer.state[param]
    if not state:
        state["exp_avg"] = torch.zeros_like(param)
        state["exp_avg_sq"] = torch.zeros_like(param)
        if _counts_steps_per_parameter(optimizer):
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
    return state["exp_avg"], state["exp_avg_sq"]


def set_adam_step(optimizer: Optimizer, step: int) -> None:
    """Sets the number of updates done so far, on which the bias correction depends."""
    for group in optimizer.param_groups:
        if not _counts_steps_per_parameter(optimizer):
            group["step"] = step
            continue
        for param in group["params"]:
            adam_moments(optimizer, param)
            optimizer.state[param]["step"].fill_(step)


def _counts_steps_per_parameter(optimizer: Optimizer) -> bool:
    """Apex counts them per group."""
    return isinstance(optimizer, torch.optim.AdamW)
