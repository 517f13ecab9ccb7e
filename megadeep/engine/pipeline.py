"""DeepSpeed's pipeline module and engine, with every reliance on their internals."""

import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.constants import BFLOAT16
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.dualpipev import DualPipeVEngine, DualPipeVModule
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn
from torch.profiler import record_function

from megadeep.engine.zero import FlatZero
from megadeep.garbage import sparing_older_objects
from megadeep.monitor.time_shares import OPTIMIZER, PIPELINE_WAIT
from megadeep.parallel.layout import Layout

Instructions = dict[type, Callable[..., None]]


class StageModule(PipelineModule):
    """To DeepSpeed, a stage is one function and its flat buffers."""

    run_stage: Callable[[Any, int], Any]
    active_phase = 0

    def __init__(self, layout: Layout, stages: int) -> None:
        _adopt_process_group()
        topology = PipeModelDataParallelTopology(layout.pipeline, layout.tensor, layout.data)
        super().__init__([nn.Identity()] * stages, topology=topology, partition_method="uniform")
        self.flat = nn.ParameterList()

    def forward(self, inputs: Any) -> Any:
        return self.run_stage(inputs, self.active_phase)


class DualStageModule(StageModule, DualPipeVModule):
    pass


def _adopt_process_group() -> None:
    # On a CPU DeepSpeed would compile a shared-memory op at first use; a killed build hangs later starts.
    compatible = deepspeed.ops.__compatible_ops__
    compatible.update({name: False for name in compatible if "shm" in name or "ccl" in name})
    deepspeed.init_distributed()


def _hooked(instructions: Instructions) -> Instructions:
    instructions = instructions | {
        schedule.ReduceTiedGrads: lambda engine: None,
        schedule.ReduceGrads: lambda engine: engine.reduce_gradients(),
    }
    return {kind: _labelled(kind.__name__, run) for kind, run in instructions.items()}


def _labelled(instruction: str, run: Callable[..., None]) -> Callable[..., None]:
    """Names the instruction's time in a profile."""
    if re.search("Send|Recv|Comm|Wait", instruction):
        return record_function(PIPELINE_WAIT)(run)
    return record_function(OPTIMIZER)(run) if instruction == "OptimizerStep" else run


class HookedEngine(PipelineEngine):
    """DeepSpeed's schedule, with `reduce_gradients` between the last backward pass and the update."""

    micro_batches: int

    def __init__(
        self,
        module: StageModule,
        optimizer: torch.optim.Optimizer,
        settings: dict[str, Any],
        reduce_gradients: Callable[[], None],
    ) -> None:
        self.reduce_gradients = reduce_gradients
        with sparing_older_objects():  # The constructor collects garbage a dozen times.
            super().__init__(
                args=None,
                model=module,
                optimizer=optimizer,
                mpu=module.mpu(),
                config=settings,
                config_class=DeepSpeedConfig(settings, module.mpu()),
            )

    def _cast_module_mixed_precision(self, *args: Any) -> None:
        """Each buffer has its dtype already."""

    def _broadcast_model(self) -> None:
        """The weights are written later, by the ranks that own them."""

    def _do_optimizer_sanity_check(self, optimizer: torch.optim.Optimizer) -> str:
        """fp32 takes the same ZeRO-1 class as bf16, so both run the same code."""
        return BFLOAT16

    def _configure_bf16_optimizer(self, optimizer: torch.optim.Optimizer) -> FlatZero:
        return FlatZero(
            optimizer,
            self.param_names,
            bfloat16_config=SimpleNamespace(enabled=True, immediate_grad_update=False),
            mpu=self.mpu,
            clip_grad=self.gradient_clipping(),
            dp_process_group=self.data_parallel_group,
            grad_acc_dtype=torch.float32,
        )

    def _aggregate_total_loss(self) -> None:
        """`reduce_gradients` has summed the losses, weighted by their tokens."""

    _INSTRUCTION_MAP = _hooked(PipelineEngine._INSTRUCTION_MAP)


class HookedDualEngine(HookedEngine, DualPipeVEngine):
    _INSTRUCTION_MAP = _hooked(DualPipeVEngine._INSTRUCTION_MAP)


SCHEDULES = {"1f1b": (StageModule, HookedEngine), "dualpipev": (DualStageModule, HookedDualEngine)}


def forward_only(engine: HookedEngine, batches: Iterator[Any], count: int) -> None:
    # DualPipeV finds its buffers by `micro_batches`, whatever count it is given.
    in_training, engine.micro_batches = engine.micro_batches, count
    try:
        engine.eval_batch(batches, num_micro_batches=count, reduce_output=None, bcast_loss=False)
    finally:
        engine.micro_batches = in_training


def engine_settings(global_batch: int, micro_batch: int, clip_norm: float, bf16: bool) -> dict[str, Any]:
    return {
        "train_batch_size": global_batch,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": clip_norm,
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "steps_per_print": None,
        "timers": {"throughput": {"enabled": False}},  # it would synchronise the device every micro-batch
    }
