"""AdamW from NVIDIA Apex or from PyTorch: one multi-tensor call for each set of hyperparameters."""

from typing import Protocol

import torch

from megadeep.ops import compat
from megadeep.ops.apex import apex_runs_on, apex_status
from megadeep.optim.runs import Hyperparameters, Runs


class AdamW(Protocol):
    def update(self, lr: float, number: int) -> None:
        """Updates count from 1; the bias correction depends on their `number`."""


class PyTorchAdamW:
    def __init__(
        self, groups: dict[Hyperparameters, Runs], betas: tuple[float, float], device: torch.device
    ) -> None:
        self.groups, self.betas, self.number = groups, betas, torch.zeros((), device=device)

    def update(self, lr: float, number: int) -> None:
        self.number.fill_(number)
        for (multiplier, eps, weight_decay), runs in self.groups.items():
            compat.fused_adamw(
                *(runs[kind] for kind in ("weight", "gradient", "exp_avg", "exp_avg_sq")),
                [],
                [self.number] * len(runs["weight"]),
                lr=lr * multiplier,
                beta1=self.betas[0],
                beta2=self.betas[1],
                weight_decay=weight_decay,
                eps=eps,
                amsgrad=False,
                maximize=False,
            )


class ApexAdamW:
    def __init__(self, groups: dict[Hyperparameters, Runs], betas: tuple[float, float]) -> None:
        from apex.optimizers import FusedAdam

        self.multipliers = [hyperparameters.lr_multiplier for hyperparameters in groups]
        param_groups = [
            {"params": runs["weight"], "eps": eps, "weight_decay": weight_decay}
            for (_, eps, weight_decay), runs in groups.items()
        ]
        self.apex = FusedAdam(param_groups, betas=betas, adam_w_mode=True)
        for runs in groups.values():
            for index, weight in enumerate(runs["weight"]):
                weight.grad = runs["gradient"][index]
                self.apex.state[weight] = {kind: runs[kind][index] for kind in ("exp_avg", "exp_avg_sq")}

    def update(self, lr: float, number: int) -> None:
        for group, multiplier in zip(self.apex.param_groups, self.multipliers, strict=True):
            group["lr"], group["step"] = lr * multiplier, number - 1
        self.apex.step()


def build_adam(
    groups: dict[Hyperparameters, Runs], betas: tuple[float, float], device: torch.device
) -> AdamW:
    # Apex refuses an empty list, and a data rank's ranges of a small model may be all padding.
    return (
        ApexAdamW(groups, betas) if groups and apex_runs_on(device) else PyTorchAdamW(groups, betas, device)
    )


def describe_adam(device: torch.device) -> str:
    """Which of the two runs on `device`, and why."""
    usable, reason = apex_status()
    if apex_runs_on(device):
        return f"Apex FusedAdam ({reason})"
    return f"PyTorch fused AdamW ({f'NVIDIA Apex does not run on {device}' if usable else reason})"
