"""AdamW: its formula, and the fused kernels of NVIDIA Apex and of PyTorch, which training uses."""

import math

import torch
from torch import Tensor

from megadeep.ops import compat
from megadeep.ops.apex import apex_runs_on, apex_status
from megadeep.optim.interface import Optimizer
from megadeep.optim.runs import Runs
from megadeep.optim.scaling import Hyperparameters
from megadeep.optim.traits import BUILT_IN


class AdamW(Optimizer):
    """What `optimizer.name=adamw` computes. Subclass it to try a variant."""

    state = BUILT_IN["adamw"].state

    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        state: dict[str, Tensor],
        *,
        lr: float,
        weight_decay: float,
        step: int,
        eps: float | None = None,
    ) -> None:
        beta1, beta2 = self.config.betas
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        squares = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        size = squares.sqrt().div_(math.sqrt(1 - beta2**step)).add_(self.config.eps if eps is None else eps)
        weight.mul_(1 - lr * weight_decay).addcdiv_(mean, size, value=-lr / (1 - beta1**step))


class PyTorchAdamW:
    """Runs PyTorch's fused AdamW, in one multi-tensor call for each set of hyperparameters."""

    def __init__(
        self, groups: dict[Hyperparameters, Runs], betas: tuple[float, float], device: torch.device
    ) -> None:
        self.groups, self.betas = groups, betas
        self.numbers = {
            missed: torch.zeros((), device=device) for missed in {g.missed_updates for g in groups}
        }

    def update(self, lr: float, number: int) -> None:
        for missed, own_number in self.numbers.items():
            own_number.fill_(number - missed)
        for (multiplier, eps, weight_decay, missed), runs in self.groups.items():
            compat.fused_adamw(
                *(runs[kind] for kind in ("weight", "gradient", "exp_avg", "exp_avg_sq")),
                [],
                [self.numbers[missed]] * len(runs["weight"]),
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

        self.hyperparameters = list(groups)
        param_groups = [
            {"params": runs["weight"], "eps": own.eps, "weight_decay": own.weight_decay}
            for own, runs in groups.items()
        ]
        self.apex = FusedAdam(param_groups, betas=betas, adam_w_mode=True)
        for runs in groups.values():
            for index, weight in enumerate(runs["weight"]):
                weight.grad = runs["gradient"][index]
                self.apex.state[weight] = {kind: runs[kind][index] for kind in ("exp_avg", "exp_avg_sq")}

    def update(self, lr: float, number: int) -> None:
        for group, own in zip(self.apex.param_groups, self.hyperparameters, strict=True):
            group["lr"], group["step"] = lr * own.lr_multiplier, number - own.missed_updates - 1
        self.apex.step()


def build_adam(
    groups: dict[Hyperparameters, Runs], betas: tuple[float, float], device: torch.device
) -> ApexAdamW | PyTorchAdamW:
    # Apex refuses an empty list, and a data rank's ranges of a small model may be all padding.
    return (
        ApexAdamW(groups, betas) if groups and apex_runs_on(device) else PyTorchAdamW(groups, betas, device)
    )


def describe_adam(device: torch.device) -> str:
    """Says whether Apex's AdamW or PyTorch's runs on `device`, and why."""
    usable, reason = apex_status()
    if apex_runs_on(device):
        return f"Apex FusedAdam ({reason})"
    return f"PyTorch fused AdamW ({f'NVIDIA Apex does not run on {device}' if usable else reason})"
