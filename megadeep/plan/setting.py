"""One way to run a model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from megadeep.config.layout import Layout
from megadeep.config.parallel import ParallelConfig
from megadeep.config.zero import Zero
from megadeep.description.expert_work import host_needs_sizes
from megadeep.description.work import Workload
from megadeep.model.spec import ModelSpec
from megadeep.plan.contents import CutModel, Share
from megadeep.plan.gpus import H100, Gpu
from megadeep.plan.hardware import Hardware
from megadeep.schedules.schedule import Schedule


class OptimizerNeeds(NamedTuple):
    """All that `plan` knows of an optimizer."""

    matrix_states: int  # the fp32 tensors like the weight that it keeps for each of the layers' matrices
    other_states: int  # and for each other tensor
    whole_matrices: bool = False  # One rank gathers each of those matrices, and works on it as Muon does.


ADAMW = OptimizerNeeds(2, 2)


@dataclass(frozen=True)
class Setting:
    model: CutModel
    parallel: ParallelConfig  # for the schedule and the options; the degrees are the layout's business
    layout: Layout
    micro_batch: int
    global_batch: int
    bf16: bool
    on_gpu: bool
    native: bool = True  # the kernels; else plain PyTorch's
    optimizer: OptimizerNeeds = ADAMW
    cuda_graphs: bool = False
    gpu: Gpu = H100
    realistic: bool = False  # which of the GPU's two sets of rates; else the best case
    compiled: bool = False
    document_length: int | None = None  # a typical one; None: attention crosses them, or nobody knows
    fp8: bool = False  # for the layers' GEMMs; `bf16` is then true as well

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @cached_property
    def zero(self) -> Zero:
        return self.parallel.zero_settings

    @property
    def hardware(self) -> Hardware:
        return self.gpu.realistic if self.realistic else self.gpu.best

    @property
    def devices_per_node(self) -> int:
        return self.hardware.per_node

    @cached_property
    def schedule(self) -> Schedule:
        return self.parallel.pipeline_schedule

    @cached_property
    def shares(self) -> list[Share]:
        """What each pipeline rank holds."""
        return self.model.shares(self.parallel)

    @cached_property
    def load(self) -> Workload:
        how = self.parallel.splits_tokens, self.bf16, self.native, self.on_gpu, self.compiled
        # A pass is the same for any number of stages and replicas, so their layouts share cached results.
        layout = replace(self.layout, pipeline=1, data=self.layout.expert)
        load = Workload(self.micro_batch, self.spec.seq_len, layout, *how, self.document_length)
        return load._replace(selective=self.parallel.recompute == "selective", fp8=self.fp8)

    @cached_property
    def can_use_graphs(self) -> bool:
        """No CUDA graph holds the context ranks' transfers, or a mixture that makes the host wait."""
        waits = self.spec.config.experts and host_needs_sizes(self.load, self.spec.config)
        return self.layout.context == 1 and not waits

    @property
    def uses_graphs(self) -> bool:
        return self.cuda_graphs and self.can_use_graphs

    @cached_property
    def micro_batches(self) -> int:
        return self.layout.micro_batches(self.global_batch, self.micro_batch)
