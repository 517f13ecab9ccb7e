"""Everything that fixes a model's tensors, and what a rank needs besides to build its share of them."""

from dataclasses import dataclass, field

import torch

from megadeep.config.model import ModelConfig
from megadeep.parallel.collectives import TensorGroup


@dataclass(frozen=True)
class Vocabulary:
    size: int
    end_id: int | None = None  # ends a document
    pad_id: int | None = None  # an encoder does not attend to it


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    vocabulary: Vocabulary
    seq_len: int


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
