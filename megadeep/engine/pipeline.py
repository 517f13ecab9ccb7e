"""DeepSpeed's pipeline engine and ZeRO-1 optimizer, adapted to flat buffers.

Every reliance on DeepSpeed's internals is here, in instructions.py or in zero.py;
tests/engine/test_deepspeed.py holds each.
"""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.constants import BFLOAT16
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.pipe.schedule import OptimizerStep, ReduceGrads
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn
from torch.profiler import record_function

from megadeep.config.training import TrainConfig
from megadeep.engine.instructions import OUR_INSTRUCTIONS, RankSchedule
from megadeep.engine.zero import FlatMemory, FlatZero, UpdateHooks
from megadeep.garbage import sparing_older_objects
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.parallel.layout import Layout


def _import_muon_uncompiled() -> None:
    """DeepSpeed's optimizer imports its Muon, whose unused @torch.compile would cost every rank seconds."""
    before = os.environ.get("TORCHDYNAMO_DISABLE")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    try:
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        if before is None:
            del os.environ["TORCHDYNAMO_DISABLE"]
        else:
            os.environ["TORCHDYNAMO_DISABLE"] = before


_import_muon_uncompiled()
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
    """To DeepSpeed, a stage is some flat buffers. It makes the process groups."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        _adopt_process_group(device)
        grid = PipeModelDataParallelTopology(layout.pipeline, layout.tensor, layout.data)
        with redirect_stdout(io.StringIO()):
            super().__init__([nn.Identity()] * layout.pipeline, topology=grid, partition_method="uniform")
        self.flat = nn.ParameterList()
        self.tensor_group: dist.ProcessGroup = self.mpu().get_slice_parallel_group()
        self.data_group: dist.ProcessGroup = self.mpu().get_data_parallel_group()


class HookedEngine(PipelineEngine):
    """DeepSpeed's step, over our schedules. Each of the optimizer's parameter groups is one flat buffer."""

    def __init__(
        self,
        module: StageModule,
        schedule: RankSchedule,
        optimizer: torch.optim.Optimizer,
        hooks: UpdateHooks,
        train: TrainConfig,
        clip_norm: float,
        dtype: torch.dtype,
    ) -> None:
        self.hooks, self.reduce_gradients = hooks, hooks.reduce_gradients
        self.schedule = schedule
        module.flat.extend(group["params"][0] for group in optimizer.param_groups)
        settings = {
            "train_batch_size": train.global_batch,
            "train_micro_batch_size_per_gpu": train.micro_batch,
            "gradient_clipping": clip_norm,
            "zero_optimization": {"stage": 1},
            "bf16": {"enabled": dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
            "steps_per_print": None,
            "timers": {"throughput": {"enabled": False}},  # it would synchronise every micro-batch
        }
        # The constructor collects garbage a dozen times, and prints the memory in use.
        with sparing_older_objects(), redirect_stdout(io.StringIO()):
            super().__init__(
                args=None,
                model=module,
                optimizer=optimizer,
                mpu=module.mpu(),
                config=settings,
                config_class=DeepSpeedConfig(settings, module.mpu()),
            )

    def flat_memory(self) -> list[FlatMemory]:
        zero = self.optimizer
        whole = [flat.data for flat in zero.bf16_groups_flat], zero.fp32_groups_gradients_flat
        return list(
            map(FlatMemory, *whole, zero.fp32_groups_flat_partition, zero.fp32_groups_gradient_flat_partition)
        )

    def publish_masters(self) -> None:
        """Round the masters into the weights, and all-gather those over the data ranks."""
        self.optimizer.update_lp_params()

    def run_step(self, batches: Iterator[tuple[Tensor, Tensor]]) -> tuple[float, bool]:
        """Returns the gradient norm, and whether the update was skipped."""
        self.train_batch(batches)
        return float(self.optimizer._global_grad_norm), self.optimizer.overflow

    def register_compile_pass(self, *args: Any) -> None:
        """On a GPU it would import all of Inductor, for DeepCompile, which is not used."""

    def _cast_module_mixed_precision(self, *args: Any) -> None:
        """Each buffer has its dtype already."""

    def _broadcast_model(self) -> None:
        """The weights are written later, by the ranks that own them."""

    def _do_optimizer_sanity_check(self, optimizer: torch.optim.Optimizer) -> str:
        """fp32 takes the same ZeRO-1 class as bf16, so both run the same code."""
        return BFLOAT16

    def _configure_bf16_optimizer(self, optimizer: torch.optim.Optimizer) -> FlatZero:
        return FlatZero(
            self.hooks,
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

    def _train_schedule(self) -> RankSchedule:
        return self.schedule

    _INSTRUCTION_MAP = OUR_INSTRUCTIONS | {
        ReduceGrads: lambda engine: engine.reduce_gradients(),
        OptimizerStep: record_function(OPTIMIZER)(PipelineEngine._exec_optimizer_step),
    }
