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
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.pipe.schedule import OptimizerStep, ReduceGrads
from deepspeed.runtime.pipe.topology import PipelineParallelGrid
from deepspeed.utils.timer import NoopTimer
from torch import Tensor, nn
from torch.profiler import record_function

from megadeep.config.layout import BATCH
from megadeep.config.training import TrainConfig
from megadeep.engine.instructions import OUR_INSTRUCTIONS, RankSchedule
from megadeep.garbage import sparing_older_objects
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.parallel.mesh import Mesh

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


class MeshGrid(PipelineParallelGrid):
    """Our mesh, as DeepSpeed's engine reads it. The base class would make process groups of its own."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.global_rank = mesh, mesh.rank
        self.pipe_parallel_size, self.stage_id = mesh.size("pipeline"), mesh.index("pipeline")
        self.data_parallel_size, self.data_parallel_id = mesh.size(*BATCH), mesh.index(*BATCH)
        self.dp_proc_group, self.dp_group = mesh.group(*BATCH), mesh.members(*BATCH)
        # It sees no parameters, so it has nothing that is split.
        self.model_parallel_size = self.slice_parallel_size = self.ds_model_world_size = 1
        self.ds_model_rank, self.ds_model_proc_group = 0, None

    def get_stage_id(self) -> int:
        return int(self.stage_id)

    def get_slice_parallel_rank(self) -> int:
        return 0

    def stage_to_global(self, stage_id: int) -> int:
        return self.mesh.members("pipeline")[stage_id]


class StageModule(PipelineModule):
    """DeepSpeed's view of a stage, which is empty."""

    def __init__(self, mesh: Mesh) -> None:
        nn.Module.__init__(self)
        self._grid, self._local_start, self._local_stop = MeshGrid(mesh), 0, 0
        self.tied_comms: dict[str, Any] = {}
        self.loss_fn, self.activation_checkpoint_interval, self.dynamic_shape = None, 0, False


class UpdateHooks(NamedTuple):
    """What follows the last backward pass. DeepSpeed takes it for its optimizer."""

    reduce_gradients: Callable[[], None]
    step: Callable[[], None]
    param_groups: tuple[()] = ()


class HookedEngine(PipelineEngine):
    """DeepSpeed's step, over our schedules. It sees no parameters, so it never loops over them."""

    def __init__(
        self, mesh: Mesh, device: torch.device, schedule: RankSchedule, hooks: UpdateHooks, train: TrainConfig
    ) -> None:
        _adopt_process_group(device)
        self.schedule, module = schedule, StageModule(mesh)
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
        """Does nothing. On a GPU, DeepSpeed's own would import all of Inductor for the unused DeepCompile."""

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
