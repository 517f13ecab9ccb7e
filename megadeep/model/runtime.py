"""What a rank needs, besides a model's spec, to build and run its share."""

from dataclasses import dataclass, field

import torch

from megadeep.parallel.collectives import TensorGroup


@dataclass(frozen=True)
class Runtime:
    """How a rank computes. None of it changes the maths beyond rounding."""

    group: TensorGroup = field(default_factory=TensorGroup)
    dtype: torch.dtype = torch.float32  # of the matrix products; the residual stream is always fp32
    kernels: str = "auto"
    recompute_every: int = 0  # such layers keep only their input, and run again in the backward pass
    compile: bool = False

    @property
    def fused(self) -> bool:
        """Whether the native kernels have passed their self-check."""
        return self.kernels == "native"

    def for_products(self, x: torch.Tensor) -> torch.Tensor:
        # At fp32 nothing is cast, so an unsplit model follows `.double()` as any module does.
        return x if self.dtype in (torch.float32, x.dtype) else x.to(self.dtype)
