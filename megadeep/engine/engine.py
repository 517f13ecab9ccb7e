"""One rank's stage, optimizer state and training step."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch.profiler import record_function

from megadeep.config.layout import AXES, BATCH, Layout
from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.config.training import TrainConfig
from megadeep.engine import drift, messages
from megadeep.engine.evaluation import Evaluator, Observer
from megadeep.engine.expert_loads import ExpertLoads
from megadeep.engine.instructions import RankSchedule
from megadeep.engine.layer_signals import LayerSignals
from megadeep.engine.pipeline import HookedEngine, UpdateHooks
from megadeep.engine.results import Fault, StepResult
from megadeep.engine.stage_passes import StagePasses, describe_schedule
from megadeep.engine.update import Update
from megadeep.garbage import without_collections
from megadeep.graphs.stage_graphs import StageGraphs
from megadeep.model.cuts import plan_ranks, token_holders
from megadeep.model.documents import EXACT_OFFSETS_FROM
from megadeep.model.flops import TrainingFlops
from megadeep.model.patterns import uses_offsets
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import MicroBatch, Stage
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.optim.buckets import Buckets
from megadeep.optim.memory import HeldMemory
from megadeep.optim.overlap import Overlap
from megadeep.optim.replicas import ReplicaGroups
from megadeep.optim.scaling import Scaling
from megadeep.optim.sharded import ShardedOptimizer
from megadeep.optim.state import OptimizerShard
from megadeep.optim.zero.overlap import PooledOverlap
from megadeep.parallel.mesh import Mesh
from megadeep.runtime.compute import Compute
from megadeep.schedules.transfers import training_program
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
        self.scaling = scaling or Scaling.new(spec, optimizer)
        mesh, device, schedule = Mesh(layout, dist.get_rank()), compute.device, parallel.pipeline_schedule
        self.mesh, self.stage_number = mesh, mesh.index("pipeline")

        group = mesh.tensor_group(parallel.sequence)
        passes = parallel.recompute_every, train.compile
        selective = parallel.recompute == "selective"
        splits = mesh.expert_group(), mesh.context_group(parallel.sequence)
        runtime = Runtime(group, compute.dtype, compute.backend, *passes, *splits, selective=selective)
        self.plans = plan_ranks(spec, parallel)
        self.stage = Stage(spec, self.plans[self.stage_number], runtime)
        self.reads_data = self.stage_number == 0 or self.stage.plans[-1].last
        if not spec.config.attend_across_documents:  # to count the documents
            self.reads_data |= uses_offsets(spec.config, device, compute.dtype)
        self.evaluator = Evaluator(self.stage, mesh, (train.micro_batch, spec.seq_len), schedule)
        self.replicas = ReplicaGroups.of(
            mesh,
            group,
            token_holders(spec, self.plans),
            parallel.zero_settings,
            self.scaling.traits.whole_matrices,
        )

        self.micro_batches = layout.micro_batches(train.global_batch, train.micro_batch)
        order = schedule.order(self.stage_number, self.micro_batches)
        buckets = Buckets.of(self.stage.plans, spec.config, parallel, layout, order)
        self.optimizer = ShardedOptimizer(self.stage, buckets, self.replicas, self.scaling, device)
        overlap = PooledOverlap if buckets.are_pooled else Overlap
        self.overlap = overlap(buckets, self.optimizer, self.stage, parallel.overlap)
        self.stage.watch(self.overlap)
        self.signals = LayerSignals(self.stage, device)
        self.loads = ExpertLoads(self.stage) if spec.config.experts else None
        shape = train.global_batch, spec.seq_len
        added_names = spec.added_losses if spec.added_losses or spec.config.own_branches else None
        self.update = Update(self.optimizer, self.signals, shape, optimizer.clip_norm, added_names)
        self.stage.added_losses = self.update.added_losses
        # Of the ranks that run the same sequences, one counts their FLOPs and their tokens.
        self._flops = TrainingFlops(spec) if mesh.index(*(set(AXES) - set(BATCH))) == 0 else None
        self.passes = StagePasses(self.stage, train, self.update.totals, schedule.defers_weights)
        self.passes.loss_weight = self.update.loss_weight
        self.schedule_description = describe_schedule(schedule, self.stage, buckets.are_pooled)
        steps = RankSchedule(schedule, self.micro_batches, self.passes, self.evaluator.links)
        self.pipeline = HookedEngine(
            mesh, device, steps, UpdateHooks(self.overlap.finish_reduction, self.update.run), train
        )
        if schedule.defers_weights:
            self.stage.allow_deferral(wholly=buckets.are_pooled)
        self.schedule = schedule
        self.graphs: StageGraphs | None = None

    def connect(self) -> None:
        """On GPUs, makes each transfer of a step once, on zeros. Call it before the weights are written.

        NCCL allocates buffers when a pair of ranks first talks, and when a group first meets a kind and size
        of collective. It cannot use the memory in torch's cache, so at a step's peak it might find none.
        The weights' all-gathers are left to `adopt_optimizer_shards`.
        """
        if self.compute.device.type != "cuda":
            return
        self.evaluator.connect()
        self.evaluator.links.connect(training_program(self.schedule, self.stage_number, self.micro_batches))
        self.overlap.connect()
        for exchange in self.optimizer.exchanges:
            exchange.connect()
        for sums in (self.update.sums, self.signals.sums, *([self.loads.counts] if self.loads else [])):
            dist.all_reduce(sums)

    def use_graphs(self, world: World, report: Callable[[bool, str], None]) -> StageGraphs:
        """Later steps replay CUDA graphs. `report` learns whether those passed their check, and how."""
        in_flight = self.schedule.in_flight(self.stage_number, self.micro_batches)
        passes = self.train.micro_batch, in_flight, self.schedule.defers_weights
        self.graphs = StageGraphs(self.stage, *passes, world, report, self.optimizer.gradient_pool)
        return self.graphs

    @property
    def optimizer_shards(self) -> list[OptimizerShard]:
        """This rank's optimizer state, to read or write until the next step."""
        self.overlap.await_weights()
        return [held.owned for held in self._all_memory]

    @property
    def _all_memory(self) -> list[HeldMemory]:
        return [*self.optimizer.memory, *self.optimizer.frozen]

    def initialise(self, seed: int) -> None:
        """Train from the seed's initial weights."""
        self.stage.initialise(
            seed, [view for owned in self.optimizer_shards for view in owned.views("weight")]
        )
        self.adopt_optimizer_shards(updates=0)

    def adopt_optimizer_shards(self, updates: int, missed_updates: Mapping[str, int] | None = None) -> None:
        """Train from what has been written into `optimizer_shards`, as the state after `updates` updates.

        `missed_updates` says, by name, how many of them came before a tensor's state began.
        """
        self.optimizer.restart(updates, missed_updates or {})
        self.optimizer.round_loaded_masters()
        self.overlap.publish_weights()
        self.overlap.await_weights()

    def step(self, batches: Sequence[MicroBatch], lr: float, monitored: bool = False) -> StepResult:
        """Trains one step, with gradient accumulation over `batches`.

        If `monitored`, the result includes each layer's signals. The host waits for the device once. When
        this returns, the all-gather of the new weights may still be running.
        """
        counted = batches if self._flops else []
        if monitored:
            self.signals.begin()
        graphs = (
            self.graphs.replaying(monitored, self.overlap.await_weights) if self.graphs else nullcontext()
        )
        has_few_shapes = self.spec.seq_len < EXACT_OFFSETS_FROM or self.train.compile or self.graphs
        expecting = self.stage.expecting(batches if has_few_shapes else ())
        # Collections would take an eighth of a step of 5,000 layers.
        with expecting, without_collections(), self.overlap.passes(), graphs:
            self.update.begin(lr, self._flops.of(counted) if self._flops else 0, counted)
            if self.loads:
                self.loads.begin()
            self.overlap.begin_step(self.micro_batches)
            self.pipeline.run_step((messages.pack(inputs, targets), targets) for inputs, targets in batches)
        loss, grad_norm, tokens, skipped, flops, added_losses = self.update.outcome
        layers = self.signals.end() if self.signals.active else []
        with record_function(OPTIMIZER):
            if self.loads:
                self.loads.end(updated=not skipped)
                if monitored:
                    self.loads.add_to(layers)
            self.overlap.end_step(updated=not skipped)
        fault = self._find_fault(batches, loss, layers) if skipped else None
        return StepResult(loss, grad_norm, tokens, layers if monitored else [], fault, flops, added_losses)

    def evaluate(self, batches: Iterable[MicroBatch], count: int) -> float:
        """The mean cross-entropy over `count` micro-batches on each data rank. No state changes."""
        loss, tokens = self.summed_loss(batches, count)
        return loss / tokens if tokens else math.nan

    def summed_loss(
        self, batches: Iterable[MicroBatch], count: int, observe: Observer | None = None
    ) -> tuple[float, int]:
        """The same as a sum, with the number of tokens that counted."""
        with self.evaluating():
            return self.evaluator.summed_loss(batches, count, observe=observe)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Encloses forward passes between two steps."""
        self.overlap.await_weights()
        with self.overlap.passes(), self.stage.evaluating():
            yield

    def audit(self, world: World) -> None:
        """Raises on all ranks if the replicas of a parameter differ."""
        if world.size > 1:
            self.overlap.await_weights()
            world.together(lambda: drift.audit(self._all_memory, self.mesh, world))

    def _find_fault(self, batches: Sequence[MicroBatch], loss: float, layers: list[dict[str, Any]]) -> Fault:
        if math.isfinite(loss):
            return Fault.first_in("backward", layers[::-1], "grad_norm")
        # Every random draw is a function of position, so this repeats the pass that failed.
        self.signals.begin()
        with self.overlap.passes():
            self.evaluator.summed_loss(batches, self.micro_batches, dropout=True)
        return Fault.first_in("forward", self.signals.end(), "activation_variance")
