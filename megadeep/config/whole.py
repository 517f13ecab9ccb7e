"""A whole run's settings, and the checks that span sections."""

from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import PrivateAttr, model_validator

from megadeep.config.data import DataConfig
from megadeep.config.fp8 import fp8_obstacle
from megadeep.config.layout import REPLICAS, Layout
from megadeep.config.model import ModelConfig
from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.config.phases import PhaseConfig
from megadeep.config.section import Section
from megadeep.config.training import CheckpointConfig, MonitorConfig, RunConfig, TrainConfig
from megadeep.errors import UserError


@dataclass(frozen=True)
class Provenance:
    """Who chose a config's values, which a resume needs to know. It is no part of two configs' equality."""

    overrides: dict[str, Any] = field(default_factory=dict, compare=False)
    """By dotted key, with their values as they were typed."""
    unstated: dict[str, Any] = field(default_factory=dict, compare=False)
    """The keys that the user has left to a default or to a shipped config, with the values that they got."""
    derived: frozenset[str] = field(default=frozenset(), compare=False)
    """Those of them that follow from the model's size."""
    run_dir: str = field(default="", compare=False)
    """As it was spelt, which stays the same when a command is run in another folder."""


class Config(Section):
    run: RunConfig
    model: ModelConfig
    data: DataConfig
    parallel: ParallelConfig = ParallelConfig.model_validate({})
    train: TrainConfig
    optimizer: OptimizerConfig
    checkpoint: CheckpointConfig = CheckpointConfig.model_validate({})
    monitor: MonitorConfig = MonitorConfig.model_validate({})
    phases: tuple[PhaseConfig, ...] = ()
    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def with_provenance(self, provenance: Provenance) -> Self:
        copy = self.model_copy()
        copy._provenance = provenance
        return copy

    @property
    def tokens_per_step(self) -> int:
        """The tokens in a step's batch, including padding and tokens that have no label."""
        return self.train.global_batch * self.data.seq_len

    @property
    def own_code(self) -> list[str]:
        """The settings that name a user's class or function, as `key=value`. Training imports them all."""
        train, optimizer = self.train, self.optimizer
        named = {"train.loss_class": train.loss_class, "optimizer.name": optimizer.name}
        named["optimizer.schedule"] = optimizer.schedule
        others = [f"{key}={name}" for key, name in named.items() if name and ":" in name]
        return [*self.model.own_classes, *others, *(f"train.callbacks={name}" for name in train.callbacks)]

    def sections(self) -> dict[str, dict[str, Any]]:
        """The settings as JSON values, without the phases."""
        return self.model_dump(mode="json", exclude={"phases"})

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.optimizer.warmup_tokens is not None and self.train.tokens is None:
            raise ValueError("optimizer.warmup_tokens needs train.tokens")
        if self.optimizer.decay_tokens and self.train.tokens is None:
            raise ValueError("optimizer.decay_tokens needs train.tokens")
        if self.optimizer.decay_steps and self.train.steps is None:
            raise ValueError("optimizer.decay_steps needs train.steps; with train.tokens, set decay_tokens")
        return self

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if obstacle := self.parallel.obstacle(self.model):
            raise ValueError(obstacle)
        tensor, context = self.parallel.tensor, self.parallel.context
        if context > 1 and self.train.compile:
            raise ValueError(
                f"train.compile cannot trace the transfers of parallel.context={context}; set it to false"
            )
        # Context ranks pad their rows to fit.
        if self.parallel.sequence and context == 1 and self.train.micro_batch * self.data.seq_len % tensor:
            raise ValueError(
                f"parallel.sequence=true needs train.micro_batch={self.train.micro_batch} × "
                f"data.seq_len={self.data.seq_len} to be a multiple of parallel.tensor={tensor}"
            )
        return self

    @model_validator(mode="after")
    def _check_fp8(self) -> Self:
        if self.train.precision == "fp8":
            if self.train.compile:
                raise ValueError("train.precision=fp8 does not run under train.compile; set one of them back")
            if obstacle := fp8_obstacle(self.model, self.parallel.tensor):
                raise ValueError(f"train.precision=fp8 does not suit this model: {obstacle}")
        return self

    @property
    def needed_ranks(self) -> str:
        """The settings that ask for ranks, and how many, for messages."""
        parallel = self.parallel
        copy = f"parallel.tensor={parallel.tensor} × parallel.pipeline={parallel.pipeline}"
        copy += f" × parallel.context={parallel.context}" * (parallel.context > 1)
        if parallel.data:
            return f"{copy} × parallel.data={parallel.data} needs {parallel.layout(parallel.data).ranks}"
        by_expert = f" × parallel.expert={parallel.expert}" * (parallel.expert > 1)
        return f"{copy}{by_expert} needs a multiple of {parallel.layout(parallel.expert).ranks}"

    def layout(self, launched_ranks: int | None = None) -> Layout:
        """The layout on a launcher's ranks, or without a launcher (None). It is checked against the batch."""
        parallel, train = self.parallel, self.train
        per_copy = parallel.layout(data=1).ranks
        least_ranks = per_copy * parallel.expert
        degree = parallel.data or parallel.expert * max(1, (launched_ranks or 0) // least_ranks)
        if launched_ranks is not None and launched_ranks != per_copy * degree:
            raise UserError(f"the launcher started {launched_ranks} rank(s), but {self.needed_ranks}")
        if train.global_batch % (train.micro_batch * degree):
            raise UserError(
                f"train.global_batch={train.global_batch} must be a multiple of "
                f"train.micro_batch={train.micro_batch} × parallel.data={degree}"
            )
        layout = parallel.layout(degree)
        replicas = layout.size(*REPLICAS)
        if parallel.zero_ranks and parallel.zero_ranks < replicas and replicas % parallel.zero_ranks:
            ranks = f"{replicas} data{' × context' * (layout.context > 1)} ranks"
            raise UserError(f"parallel.zero_ranks={parallel.zero_ranks} must divide the {ranks}")
        count = layout.micro_batches(train.global_batch, train.micro_batch)
        if count < (least := parallel.pipeline_schedule.least_micro_batches):
            raise UserError(
                f"parallel.schedule={parallel.schedule} needs at least {least // parallel.pipeline} × "
                f"parallel.pipeline = {least} "
                f"micro-batches, but train.global_batch / (train.micro_batch × parallel.data) is {count}"
            )
        return layout
