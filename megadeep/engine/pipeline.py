"""DeepSpeed's pipeline engine, adapted to our stages and our optimizer.

Every reliance on DeepSpeed's internals is here or in instructions.py;
tests/engine/test_deepspeed.py holds each.
"""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.pipe.schedule import OptimizerStep, ReduceGrads
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils.timer import NoopTimer
from torch import Tensor, nn
from torch.profiler import record_function

from megadeep.config.training import TrainConfig
from megadeep.engine.instructions import OUR_INSTRUCTIONS, RankSchedule
from megadeep.garbage import sparing_older_objects
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.parallel.layout import Layout

# Its own handler keeps the stdout that it was imported under, which a later run may have closed.
deepspeed.utils.logger.handlers = [logging.lastResort]
deepspeed.utils.logger.setLevel(logging.ERROR)
# Finding them out runs compilers on every rank. On a CPU it would then build one, and a killed build hangs.
deepspeed.ops.__compatible_ops__ = {}


def _adopt_process_group(device: torch.device) -> None:
    """An earlier engine of this process may have had another device, and groups that are gone."""
    if get_accelerator().device_name() != device.type:
        module = import_module(f"deepspeed.accelerator.{device.type}_accelerator")
        set_accelerator(getattr(module, f"{device.type.upper()}_Accelerator")())
    deepspeed.utils.groups._release_process_group_references()
    deepspeed.init_distributed()


class StageModule(PipelineModule):
    """DeepSpeed's view of a stage, which is empty. It makes the process groups."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        _adopt_process_group(device)
        grid = PipeModelDataParallelTopology(layout.pipeline, layout.tensor, layout.data)
        with redirect_stdout(io.StringIO()):
            super().__init__([nn.Identity()] * layout.pipeline, topology=grid, partition_method="uniform")
        self.tensor_group: dist.ProcessGroup = self.mpu().get_slice_parallel_group()
        self.data_group: dist.ProcessGroup = self.mpu().get_data_parallel_group()


class UpdateHooks(NamedTuple):
    """What follows the last backward pass. DeepSpeed takes it for its optimizer."""

    reduce_gradients: Callable[[], None]
    step: Callable[[], None]
    param_groups: tuple[()] = ()


class HookedEngine(PipelineEngine):
    """DeepSpeed's step, over our schedules. It sees no parameters, so it never loops over them."""

    def __init__(
        self, module: StageModule, schedule: RankSchedule, hooks: UpdateHooks, train: TrainConfig
    ) -> None:
        self.schedule = schedule
        settings = {
            "train_batch_size": train.global_batch,
            "train_micro_batch_size_per_gpu": train.micro_batch,
            "gradient_clipping": 0,
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
            "steps_per_print": None,
            "timers": {"throughput": {"enabled": False}},  # it would synchronise every micro-batch
        }
        # The constructor collects garbage a dozen times, and prints the memory in use.
        with sparing_older_objects(), redirect_stdout(io.StringIO()):
            super().__init__(
                args=None,
                model=module,
                optimizer=lambda parameters: hooks,
                mpu=module.mpu(),
                config=settings,
                config_class=DeepSpeedConfig(settings, module.mpu()),
            )
        self.timers = NoopTimer()  # Its timer of the step would wait for the GPU.

    def run_step(self, batches: Iterator[tuple[Tensor, Tensor]]) -> None:
        self.train_batch(batches)

    def register_compile_pass(self, *args: Any) -> None:
        """On a GPU it would import all of Inductor, for DeepCompile, which is not used."""

    def _configure_optimizer(self, build: Callable[[Any], UpdateHooks], parameters: Any) -> None:
        """The base class would take it for a torch optimizer, and wrap it."""
        self.optimizer = build(parameters)

    def _aggregate_total_loss(self) -> None:
        """The update has summed the losses, weighted by their tokens."""

    def _train_schedule(self) -> RankSchedule:
        return self.schedule

    _INSTRUCTION_MAP = OUR_INSTRUCTIONS | {
        ReduceGrads: lambda engine: engine.optimizer.reduce_gradients(),
        OptimizerStep: record_function(OPTIMIZER)(PipelineEngine._exec_optimizer_step),
    }
