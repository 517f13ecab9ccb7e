"""One rank's stage, optimizer state and training step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megadeep.config.training import OptimizerConfig, ParallelConfig, TrainConfig
from megadeep.engine import drift, messages
from megadeep.engine.layer_signals import LayerSignals
from megadeep.engine.pipeline import SCHEDULES, engine_settings, forward_only
from megadeep.engine.results import Fault, StepResult
from megadeep.garbage import without_collections
from megadeep.model.cuts import plan_ranks
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import MicroBatch, Stage
from megadeep.optim.adam import adam_moments, build_adam, set_adam_step
from megadeep.optim.buffers import plan_buffers
from megadeep.optim.replicas import ReplicaGroups, embedding_group
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.layout import Layout
from megadeep.parallel.shard import OptimizerShard, slots_of
from megadeep.parallel.world import World
from megadeep.runtime.compute import Compute


class Engine:
    """All ranks must build it, and call its methods, together."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: Layout,
        parallel: ParallelConfig,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        compute: Compute,
        lr_multipliers: dict[str, float] | None = None,
    ) -> None:
        """`lr_multipliers`, such as a stored run's, override those of `optimizer`."""
        self.spec, self.train, self.compute = spec, train, compute
        # NCCL needs all ranks in a group's first call, and DualPipeV's would come from only some.
        dist.all_reduce(torch.zeros(1, device=compute.device))
        module_class, engine_class = SCHEDULES[parallel.schedule]
        self.module = module_class(layout, parallel.stages)
        grid = self.module.mpu()
        group = TensorGroup(
            grid.get_slice_parallel_rank(),
            layout.tensor,
            grid.get_slice_parallel_group(),
            parallel.splits_tokens,
        )
        self.data_rank, stage_number = grid.get_data_parallel_rank(), grid.get_stage_id()
        self.plans = plan_ranks(spec, parallel)
        runtime = Runtime(
            group, compute.dtype, compute.kernels.backend, parallel.recompute_every, train.compile
        )
        self.stage = Stage(spec, self.plans[stage_number], runtime)
        self.reads_data = stage_number == 0 or self.stage.plans[-1].last
        self.least_micro_batches = parallel.stages if parallel.schedule == "dualpipev" else 1
        stages = embedding_group(layout, self.plans, spec.config.tie_embeddings)
        self.copies = ReplicaGroups(
            grid.get_data_parallel_group(), group, stages, first_stage=stage_number == 0
        )
        self.totals = torch.zeros(2, dtype=torch.float64, device=compute.device)  # loss, counted tokens

        self.buffers = plan_buffers(slots_of(self.stage), layout.data)
        self.lr_multipliers = optimizer.lr_multipliers(spec.config) | (lr_multipliers or {})
        adam, self.optimizer_description = self._build_optimizer(optimizer, compute)
        self.module.run_stage, self.module.loss_fn = self._run_stage, self._loss
        bf16 = compute.dtype == torch.bfloat16
        settings = engine_settings(train.global_batch, train.micro_batch, optimizer.clip_norm, bf16)
        self.pipeline = engine_class(self.module, adam, settings, self._reduce_gradients)
        self.zero, self.adam = self.pipeline.optimizer, adam
        self.zero.counted = [self.copies.is_primary(buffer.treatment) for buffer in self.buffers]
        self.gradients: list[Tensor] = self.zero.fp32_groups_gradients_flat
        for buffer, memory, gradient in zip(
            self.buffers, self.zero.bf16_groups_flat, self.gradients, strict=True
        ):
            buffer.bind(memory.data, gradient)
        self.optimizer_shards = list(self._holdings())
        self.signals = LayerSignals(self.stage, self.buffers, self.optimizer_shards, self.data_rank)
        self.zero.loss, self.zero.on_skip = self.totals[0], self._on_skip
        self.training = False  # dropout and the loss's penalties are on
        self.loss_weight = 1.0

    def _build_optimizer(
        self, config: OptimizerConfig, compute: Compute
    ) -> tuple[torch.optim.Optimizer, str]:
        groups = []
        for buffer in self.buffers:
            dtype = compute.dtype if buffer.treatment.low_precision else torch.float32
            flat = nn.Parameter(torch.zeros(buffer.numel, dtype=dtype, device=compute.device))
            self.module.flat.append(flat)
            groups.append({"params": [flat], "weight_decay": config.weight_decay * buffer.treatment.decay})
        return build_adam(groups, compute.device, lr=config.lr, betas=config.betas, eps=config.eps)

    def _holdings(self) -> Iterator[OptimizerShard]:
        for buffer, master in zip(self.buffers, self.zero.fp32_groups_flat_partition, strict=True):
            start = self.data_rank * len(master)
            exp_avg, exp_avg_sq = adam_moments(self.adam, master)
            yield OptimizerShard(
                shards=list(buffer.shards_within(start, start + len(master))),
                primary=self.copies.is_primary(buffer.treatment),
                state={"weight": master.data, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq},
            )

    def initialise(self, seed: int) -> None:
        for holding in self.optimizer_shards:
            for shard, weight in holding.views("weight"):
                shard.write_initial_values(seed, weight)
        self.adopt_optimizer_shards(updates=0)

    def adopt_optimizer_shards(self, updates: int) -> None:
        """Train from what has been written into `optimizer_shards`, as the state after `updates` updates."""
        if updates == 0:
            for holding in self.optimizer_shards:
                holding.state["exp_avg"].zero_()
                holding.state["exp_avg_sq"].zero_()
        set_adam_step(self.adam, updates)
        self.zero.update_lp_params()

    def step(self, batches: Sequence[MicroBatch], rate: float, monitored: bool = False) -> StepResult:
        for group, buffer in zip(self.adam.param_groups, self.buffers, strict=True):
            group["lr"] = rate * (self.lr_multipliers[name] if (name := buffer.treatment.rate_group) else 1.0)
        self.totals.zero_()
        self.training = True
        if self.stage.plans[-1].last:
            self._weigh_losses(batches)
        if monitored:
            self.signals.begin()
        with without_collections():  # They would take an eighth of a step of 5,000 layers.
            self.pipeline.train_batch(self._for_deepspeed(batches))
        layers = self.signals.end() if self.signals.active else []
        (loss, tokens), grad_norm = self.totals.tolist(), float(self.zero._global_grad_norm)
        fault = self._find_fault(batches, loss, layers) if self.zero.overflow else None
        return StepResult(loss / max(tokens, 1), grad_norm, int(tokens), layers if monitored else [], fault)

    def evaluate(self, batches: Iterable[MicroBatch], count: int) -> float:
        """The mean cross-entropy over `count` micro-batches on each data rank."""
        self.training = False
        self._forward_only(batches, count)
        dist.all_reduce(self.totals)
        loss, tokens = self.totals.tolist()
        return loss / tokens if tokens else math.nan

    def audit(self, world: World) -> None:
        if world.size > 1:
            buffers = list(zip(self.buffers, self.zero.bf16_groups_flat, strict=True))
            place = self.pipeline.stage_id, self.copies.tensor.rank
            world.together(lambda: drift.audit(buffers, *place, world))

    def _forward_only(self, batches: Iterable[MicroBatch], count: int) -> None:
        self.totals.zero_()
        forward_only(self.pipeline, self._for_deepspeed(batches), count)

    def _on_skip(self) -> None:
        if not self.signals.active:
            self.signals.begin()
            self.signals.before_update(self.zero.fp32_groups_gradient_flat_partition)

    def _find_fault(self, batches: Sequence[MicroBatch], loss: float, layers: list[dict[str, Any]]) -> Fault:
        if math.isfinite(loss):
            return Fault.first_in("backward", layers[::-1], "grad_norm")
        # Every random draw is a function of position, so this repeats the pass that failed.
        self.signals.begin()
        self._forward_only(batches, self.pipeline.micro_batches)
        return Fault.first_in("forward", self.signals.end(), "activation_variance")

    @staticmethod
    def _for_deepspeed(batches: Iterable[MicroBatch]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((messages.pack(inputs), targets) for inputs, targets in batches)

    def _run_stage(
        self, arrived: Tensor | tuple[Tensor, Tensor], phase: int
    ) -> Tensor | tuple[Tensor, Tensor]:
        received, message = arrived if isinstance(arrived, tuple) else (None, arrived)
        output = self.stage(messages.unpack(message, self.spec.seq_len, self.training), received, phase)
        return output if self.stage.plans[phase].last else (output.contiguous(), message)

    def _weigh_losses(self, batches: Sequence[MicroBatch]) -> None:
        """Makes the gradient a mean over the whole batch's counted tokens. The counting is on the host."""
        counted = torch.tensor(sum(int((targets >= 0).sum()) for _, targets in batches))
        if self.copies.data.size() > 1:
            dist.all_reduce(counted, group=self.copies.data)
        self.loss_weight = len(batches) / max(int(counted), 1)  # DeepSpeed divides by the micro-batches.

    def _loss(self, stream: Tensor, targets: Tensor) -> Tensor:
        penalties = (self.train.label_smoothing, self.train.z_loss) if self.training else ()
        losses = self.stage.head.cross_entropy(stream, targets.flatten(), *penalties)
        if self.copies.tensor.rank == 0:
            self.totals += torch.stack([losses.detach().sum(dtype=torch.float64), (targets >= 0).sum()])
        return losses.sum() * self.loss_weight

    def _reduce_gradients(self) -> None:
        dist.all_reduce(self.totals)
        for buffer, gradient in zip(self.buffers, self.gradients, strict=True):
            self.copies.reduce(gradient, buffer.treatment)
        if self.signals.active:
            self.signals.before_update(self.zero.fp32_groups_gradient_flat_partition)
