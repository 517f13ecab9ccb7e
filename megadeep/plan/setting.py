"""One way to run a model."""

from dataclasses import dataclass
from functools import cached_property

from megadeep.config.parallel import ParallelConfig
from megadeep.description.tensors import padded_rows
from megadeep.model.spec import ModelSpec
from megadeep.schedules.schedule import Schedule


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
    muon: bool = False
    cuda_graphs: bool = False
    devices_per_node: int = 8

    @property
    def devices(self) -> int:
        return self.parallel.tensor * self.parallel.pipeline * self.data

    @cached_property
    def schedule(self) -> Schedule:
        return self.parallel.pipeline_schedule

    @property
    def tokens(self) -> int:
        """Of a micro-batch."""
        return self.micro_batch * self.spec.seq_len

    @property
    def held_tokens(self) -> int:
        """Those whose stream one tensor rank holds."""
        return self.tokens // (self.parallel.tensor if self.parallel.sequence else 1)

    @property
    def table_rows(self) -> int:
        """Of the token table, on one tensor rank."""
        return padded_rows(-(-self.spec.vocabulary.size // self.parallel.tensor))

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.micro_batch * self.data)

    @property
    def gemm_bytes(self) -> int:
        return 2 if self.bf16 else 4

    def recomputed(self, layers: range) -> int:
        every = self.parallel.recompute_every
        return len(range(layers.start + -layers.start % every, layers.stop, every)) if every else 0
