"""What a rank needs, besides a model's spec, to build and run its share."""

from dataclasses import dataclass, field

import torch

from megadeep.config.model import ModelConfig
from megadeep.ops.attention import Heads
from megadeep.ops.backends import Backend
from megadeep.ops.backends.autograd import AUTOGRAD
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.context.group import ContextGroup
from megadeep.parallel.experts import ExpertGroup


@dataclass(frozen=True)
class Runtime:
    """How a rank computes. None of it changes the maths beyond rounding."""

    group: TensorGroup = field(default_factory=TensorGroup)
    dtype: torch.dtype = torch.float32  # of the GEMMs; the residual stream is always fp32
    backend: Backend = AUTOGRAD
    recompute_every: int = 0  # activation checkpointing: every n-th layer keeps only its input
    compile: bool = False
    expert_group: ExpertGroup = field(default_factory=ExpertGroup)
    context_group: ContextGroup = field(default_factory=ContextGroup)
    selective: bool = False  # selective recomputation

    def held(self, values: torch.Tensor, fill: int = 0) -> torch.Tensor:
        """Of a value for each of a micro-batch's tokens, those of this rank's rows of the residual stream."""
        return self.group.held(self.context_group.held(values, fill))

    def heads(self, config: ModelConfig) -> Heads:
        """This tensor rank's share of the attention heads."""
        ranks = self.group.size
        return Heads(config.heads // ranks, config.key_heads // ranks, config.head_width)

    def recomputes(self, layer: int) -> bool:
        return self.recompute_every > 0 and layer % self.recompute_every == 0

    def for_gemms(self, x: torch.Tensor) -> torch.Tensor:
        # At fp32 nothing is cast, so an unsplit model follows `.double()` as any module does.
        return x if self.dtype in (torch.float32, x.dtype) else x.to(self.dtype)
