"""The one place where a job's device, precision and kernels are chosen."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from megadeep import ops
from megadeep.config.model import ModelConfig
from megadeep.config.whole import Config
from megadeep.errors import RunError, UserError
from megadeep.ops.linear import describe_routes
from megadeep.parallel.world import World
from megadeep.runtime.device import choose_device
from megadeep.runtime.launch import Launch
from megadeep.runtime.torch_settings import torch_settings


class Compute(NamedTuple):
    """What every rank of a job computes on."""

    device: torch.device
    dtype: torch.dtype
    kernels: ops.KernelStatus
    deterministic: bool = False

    def applied(self) -> AbstractContextManager[None]:
        """PyTorch's process-wide settings for the job. Build and run the model inside it."""
        return torch_settings(self.deterministic and self.device.type == "cuda")

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def describe(self, config: Config) -> list[str]:
        """Lines for a run's log."""
        kernels = self.kernels
        routes = describe_routes(self.device, self.dtype, kernels.backend == "native")
        if config.train.compile:
            routes = f"the compiler's, as train.compile is on; in evaluated and monitored steps, {routes}"
        return [
            f"kernels: {kernels.backend} ({kernels.reason}); self-check {kernels.self_check}",
            f"products: {routes}",
        ]

    def facts(self, config: Config) -> dict[str, Any]:
        """Fields of a run's start event."""
        return {
            "device": self.device.type,
            "precision": self.precision,
            "kernels": self.kernels.backend,
            "kernels_reason": self.kernels.reason,
        }


def choose_compute(config: Config, launch: Launch, world: World, warn: Callable[[str], None]) -> Compute:
    """Settles on what all ranks can do. It is collective."""
    device = world.together(lambda: choose_device(config.run.device, launch))
    dtype = world.together(lambda: choose_dtype(config.train.precision, device, world))
    kernels = world.together(
        lambda: choose_kernels(config.run.kernels, config.model, device, dtype, world, warn)
    )
    return Compute(device, dtype, kernels, config.train.deterministic)


def choose_dtype(precision: str, device: torch.device, world: World) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    everywhere = not world.max([not has_bf16])[0]
    if precision == "bf16" and device.type == "cuda" and not everywhere:
        raise UserError("train.precision=bf16, but a GPU of this job has no bf16")
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and everywhere) else torch.float32


def choose_kernels(
    requested: str,
    model: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    world: World,
    warn: Callable[[str], None],
) -> ops.KernelStatus:
    """Native on all ranks, or on none."""
    statuses = world.all_gather(ops.check_kernels(device, model.hidden, dtype, requested, model.norm))
    lacking = [(rank, status) for rank, status in enumerate(statuses) if status.backend != "native"]
    if not lacking or requested == "torch":
        return statuses[0]
    rank, status = lacking[0]
    reason = status.reason if len(lacking) == world.size else f"on rank {rank}, {status.reason}"
    if requested == "native":
        raise (UserError if status.self_check == "not run" else RunError)(f"run.kernels=native, but {reason}")
    warn(f"all ranks run on plain PyTorch, which is slower: {reason}")
    return status._replace(reason=reason)
