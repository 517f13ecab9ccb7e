"""One rank's stage, optimizer state and training step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.config.training import TrainConfig
from megadeep.engine import drift, messages
from megadeep.engine.evaluation import Evaluator
from megadeep.engine.instructions import RankSchedule
from megadeep.engine.layer_signals import LayerSignals
from megadeep.engine.pipeline import HookedEngine, StageModule
from megadeep.engine.results import Fault, StepResult
from megadeep.engine.stage_passes import StagePasses, describe_schedule
from megadeep.engine.zero import FlatMemory, UpdateHooks
from megadeep.garbage import without_collections
from megadeep.model.cuts import plan_ranks
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import MicroBatch, Stage
from megadeep.optim.adam import adam_moments, build_adam, set_adam_step
from megadeep.optim.buffers import FlatBuffer, plan_buffers
from megadeep.optim.replicas import ReplicaGroups, embedding_group
from megadeep.optim.scaling import Scaling
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.layout import Layout
from megadeep.parallel.shard import slots_of
from megadeep.runtime.compute import Compute
from megadeep.world import World


class Engine:
    """Runs optimizer steps over this rank's pipeline stage. Building it is collective, as are its methods."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        parallel: ParallelConfig,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        compute: Compute,
        scaling: Scaling | None = None,
    ) -> None:
        """`scaling`, such as a stored run's, replaces the multipliers that follow from `optimizer`."""
        self.spec, self.train, self.compute = spec, train, compute
        self.scaling = scaling or Scaling.new(spec.config, optimizer, spec.constants)
        rank, device = dist.get_rank(), compute.device
        self.data_rank, self.stage_number = layout.data_rank_of(rank), layout.stage_of(rank)
        module, schedule = StageModule(layout, device), parallel.pipeline_schedule

        group = TensorGroup(rank % layout.tensor, layout.tensor, module.tensor_group, parallel.splits_tokens)
        runtime = Runtime(group, compute.dtype, compute.backend, parallel.recompute_every, train.compile)
        self.plans = plan_ranks(spec, parallel)
        self.stage = Stage(spec, self.plans[self.stage_number], runtime)
        self.reads_data = self.stage_number == 0 or self.stage.plans[-1].last
        self.evaluator = Evaluator(self.stage, layout, (train.micro_batch, spec.seq_len), schedule)
        stages = embedding_group(layout, self.plans, spec.config.tie_embeddings)
        self.replicas = ReplicaGroups(module.data_group, group, stages, first_stage=self.stage_number == 0)

        self.buffers = plan_buffers(slots_of(self.stage), layout.data)
        self.adam, self.optimizer_description = self._build_adam(optimizer)
        self.totals = torch.zeros(2, dtype=torch.float64, device=device)  # a step's loss and counted tokens
        self.passes = StagePasses(self.stage, train, self.totals, schedule.defers_weights)
        self.schedule_description = describe_schedule(schedule, self.stage)
        micro_batches = train.global_batch // (train.micro_batch * layout.data)
        steps = RankSchedule(schedule, micro_batches, self.passes, self.evaluator.links)
        counted = [self.replicas.is_primary(buffer.parameter_group) for buffer in self.buffers]
        hooks = UpdateHooks(self._reduce_gradients, counted, self.totals[0], self._on_skip)
        self.pipeline = HookedEngine(
            module, steps, self.adam, hooks, train, optimizer.clip_norm, compute.dtype
        )
        self.memory: list[FlatMemory] = self.pipeline.flat_memory()
        self.optimizer_shards = list(map(self._bind, self.buffers, self.memory))
        if schedule.defers_weights:
            self.stage.allow_deferral()
        self.signals = LayerSignals(self.stage, self.buffers, self.optimizer_shards, self.data_rank)

    def _build_adam(self, config: OptimizerConfig) -> tuple[torch.optim.Optimizer, str]:
        device, groups = self.compute.device, []
        for buffer in self.buffers:
            dtype = self.compute.dtype if buffer.parameter_group.low_precision else torch.float32
            flat = nn.Parameter(torch.zeros(buffer.numel, dtype=dtype, device=device))
            decay = config.weight_decay * buffer.parameter_group.decay
            groups.append({"params": [flat], "weight_decay": decay})
        return build_adam(groups, device, lr=config.lr, betas=config.betas, eps=config.eps)

    def _bind(self, buffer: FlatBuffer, memory: FlatMemory) -> OptimizerShard:
        """Gives the layers their share of a buffer, and returns this rank's optimizer state for it."""
        buffer.bind(memory.weights, memory.gradients)
        master, start = memory.master, self.data_rank * len(memory.master)
        exp_avg, exp_avg_sq = adam_moments(self.adam, master)
        return OptimizerShard(
            shards=list(buffer.shards_within(start, start + len(master))),
            primary=self.replicas.is_primary(buffer.parameter_group),
            state={"weight": master.data, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq},
        )

    def initialise(self, seed: int) -> None:
        """Train from the seed's initial weights."""
        self.stage.initialise(
            seed, [view for owned in self.optimizer_shards for view in owned.views("weight")]
        )
        self.adopt_optimizer_shards(updates=0)

    def adopt_optimizer_shards(self, updates: int) -> None:
        """Train from what has been written into `optimizer_shards`, as the state after `updates` updates."""
        if updates == 0:
            for owned in self.optimizer_shards:
                owned.state["exp_avg"].zero_()
                owned.state["exp_avg_sq"].zero_()
        set_adam_step(self.adam, updates)
        self.pipeline.publish_masters()

    def step(self, batches: Sequence[MicroBatch], lr: float, monitored: bool = False) -> StepResult:
        """One update, with gradient accumulation over `batches`. `monitored` adds each layer's signals."""
        for group, buffer in zip(self.adam.param_groups, self.buffers, strict=True):
            group["lr"] = lr * (
                self.scaling.groups[name].lr if (name := buffer.parameter_group.lr_group) else 1.0
            )
        self.totals.zero_()
        if self.stage.plans[-1].last:
            self._weigh_losses(batches)
        if monitored:
            self.signals.begin()
        with without_collections():  # They would take an eighth of a step of 5,000 layers.
            grad_norm, skipped = self.pipeline.run_step(
                (messages.pack(inputs), targets) for inputs, targets in batches
            )
        layers = self.signals.end() if self.signals.active else []
        loss, tokens = self.totals.tolist()
        fault = self._find_fault(batches, loss, layers) if skipped else None
        return StepResult(loss / max(tokens, 1), grad_norm, int(tokens), layers if monitored else [], fault)

    def evaluate(self, batches: Iterable[MicroBatch], count: int) -> float:
        """The mean cross-entropy over `count` micro-batches on each data rank. No state changes."""
        with self.stage.evaluating():
            loss, tokens = self.evaluator.summed_loss(batches, count)
        return loss / tokens if tokens else math.nan

    def audit(self, world: World) -> None:
        """Raises on all ranks if the replicas of a parameter differ."""
        if world.size > 1:
            buffers = [(buffer, held.weights) for buffer, held in zip(self.buffers, self.memory, strict=True)]
            world.together(lambda: drift.audit(buffers, self.stage_number, self.replicas.tensor.rank, world))

    def _on_skip(self) -> None:
        if not self.signals.active:
            self.signals.begin()
            self.signals.before_update([held.master_gradients for held in self.memory])

    def _find_fault(self, batches: Sequence[MicroBatch], loss: float, layers: list[dict[str, Any]]) -> Fault:
        if math.isfinite(loss):
            return Fault.first_in("backward", layers[::-1], "grad_norm")
        # Every random draw is a function of position, so this repeats the pass that failed.
        self.signals.begin()
        self.evaluator.summed_loss(batches, self.pipeline.micro_batches, dropout=True)
        return Fault.first_in("forward", self.signals.end(), "activation_variance")

    def _weigh_losses(self, batches: Sequence[MicroBatch]) -> None:
        """Makes the gradient a mean over the whole batch's counted tokens. The counting is on the host."""
        counted = torch.tensor(sum(int((targets >= 0).sum()) for _, targets in batches))
        if self.replicas.data.size() > 1:
            dist.all_reduce(counted, group=self.replicas.data)
        self.passes.loss_weight = 1 / max(int(counted), 1)

    def _reduce_gradients(self) -> None:
        dist.all_reduce(self.totals)
        for buffer, held in zip(self.buffers, self.memory, strict=True):
            self.replicas.reduce(held.gradients, buffer.parameter_group)
        if self.signals.active:
            self.signals.before_update([held.master_gradients for held in self.memory])
