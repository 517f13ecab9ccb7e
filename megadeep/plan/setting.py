"""One way to run a model."""

from dataclasses import dataclass

from megadeep.config.parallel import ParallelConfig
from megadeep.model.spec import ModelSpec


@dataclass(frozen=True)
class Setting:
    spec: ModelSpec
    parallel: ParallelConfig
    data: int
    micro_batch: int
    global_batch: int
    bf16: bool
    on_gpu: bool
    native: bool = True  # the kernels; else plain PyTorch's

    @property
    def tokens(self) -> int:
        """Of a micro-batch."""
        return self.micro_batch * self.spec.seq_len

    @property
    def held_tokens(self) -> int:
        """Those whose stream one tensor rank holds."""
        return self.tokens // (self.parallel.tensor if self.parallel.sequence else 1)

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.micro_batch * self.data)

    @property
    def gemm_bytes(self) -> int:
        return 2 if self.bf16 else 4

    @property
    def bubble(self) -> float:
        """The share of a step that a rank waits for other stages, if they are equal."""
        idle = (self.parallel.pipeline - 1) * self.parallel.pipeline / self.parallel.stages
        return idle / (self.micro_batches + idle)

    def recomputed(self, layers: range) -> int:
        every = self.parallel.recompute_every
        return len(range(layers.start + -layers.start % every, layers.stop, every)) if every else 0
