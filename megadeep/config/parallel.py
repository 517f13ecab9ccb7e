"""The section that says how the work is split over ranks."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megadeep.config.layout import Layout
from megadeep.config.model import ModelConfig
from megadeep.config.section import Positive, Section
from megadeep.config.zero import Zero
from megadeep.schedules.schedule import Schedule, ScheduleName


def _check_recompute(value: object) -> object:
    if value in ("none", "selective", "full") or (
        isinstance(value, int) and not isinstance(value, bool) and value > 0
    ):
        return value
    raise ValueError("must be none, selective, full, or a whole number n for every n-th layer")


class ParallelConfig(Section):
    tensor: Positive = Field(1, description="Tensor-parallel size: ranks that split each layer.")
    pipeline: Positive = Field(1, description="Pipeline-parallel size: stages that split the layers.")
    context: Positive = Field(
        1, description="[Context-parallel](long-context.md) size: ranks that split each sequence's tokens."
    )
    data: Positive | None = Field(
        None,
        description="Data-parallel size; null: the launcher's ranks / (tensor × context × "
        "pipeline), or else the fewest that suit `parallel.expert` and [all phases](phases.md#the-ranks).",
    )
    expert: Positive = Field(
        1,
        description="Expert-parallel size: data ranks that split each [mixture's experts](experts.md). It "
        "must divide the data ranks, and adds none.",
    )
    sequence: bool = Field(
        False, description="Sequence parallelism: tensor ranks also split the residual stream by token."
    )
    schedule: ScheduleName = Field(
        "1f1b", description="[Pipeline schedule](pipelines.md). All but 1f1b shrink the bubble."
    )
    chunks: Positive = Field(
        2,
        description="The stages that each pipeline rank holds under the `interleaved` and `zero-bubble` "
        "schedules, like Megatron-LM's virtual stages.",
    )
    overlap: bool = Field(
        True,
        description="Overlap the data-parallel reduce-scatter with the backward pass, and the all-gather "
        "with the forward pass.",
    )
    zero: Annotated[Positive, Field(le=3)] = Field(
        1,
        description="[ZeRO stage](memory.md): data ranks divide the optimizer's state (1), the summed "
        "gradients too (2), or the weights as well (3).",
    )
    zero_ranks: Positive | None = Field(
        None,
        description="The data and context ranks that divide one copy of that state; further ranks hold "
        "further copies. Null: all of them.",
    )
    offload: bool = Field(
        False,
        description="Keep the master weights, the optimizer's state and the summed gradients in "
        "[host memory](memory.md#offload).",
    )
    recompute: Annotated[Literal["none", "selective", "full"] | int, BeforeValidator(_check_recompute)] = (
        Field(
            "none",
            description="Activation checkpointing: `none`; `selective`, for only what is cheap to compute "
            "again; `full`; or n for every n-th layer.",
        )
    )

    def layout(self, data: int) -> Layout:
        return Layout(self.tensor, self.pipeline, data, self.expert, self.context)

    @property
    def pipeline_schedule(self) -> Schedule:
        return Schedule.of(self.schedule, self.pipeline, self.chunks)

    @property
    def stages(self) -> int:
        return self.pipeline_schedule.stages

    @property
    def zero_settings(self) -> Zero:
        return Zero(self.zero, self.zero_ranks, self.offload)

    @property
    def recompute_every(self) -> int:
        return self.recompute if isinstance(self.recompute, int) else int(self.recompute == "full")

    @property
    def splits_tokens(self) -> bool:
        return self.sequence and self.tensor > 1

    def describe_stages(self) -> str:
        """The settings that make up the number of stages."""
        ranks = f"parallel.pipeline={self.pipeline}"
        if self.schedule == "dualpipev":
            return f"{ranks}, which parallel.schedule=dualpipev doubles,"
        return ranks if self.stages == self.pipeline else f"{ranks} × parallel.chunks={self.chunks}"

    def obstacle(self, model: ModelConfig) -> str | None:
        """Why the model cannot be split in this way, if it cannot."""
        for name, heads in (("heads", model.heads), ("kv_heads", model.key_heads)):
            if heads % self.tensor:
                return f"model.{name}={heads} must be a multiple of parallel.tensor={self.tensor}"
        if model.ffn_width < self.tensor:
            return f"model.ffn_hidden={model.ffn_width} is below parallel.tensor={self.tensor}"
        if self.context > 1 and model.encoder_layers:
            return f"parallel.context={self.context} is not for model.arch=encoder-decoder"
        if self.context > 1 and model.attention_class:
            return (
                f"parallel.context={self.context} needs the built-in attention, because "
                f"model.attention_class={model.attention_class} would see only a part of each sequence"
            )
        if model.experts is None:
            if self.expert > 1:
                return f"parallel.expert={self.expert} needs model.experts"
        elif (count := model.experts.count) % self.expert:
            return f"model.experts.count={count} must be a multiple of parallel.expert={self.expert}"
        elif model.expert_width < self.tensor:
            return f"model.experts.ffn_hidden={model.expert_width} is below parallel.tensor={self.tensor}"
        if self.stages > (layers := model.layers + model.encoder_layers):
            counted = "model.encoder_layers + model.layers" if model.encoder_layers else "model.layers"
            return f"{self.describe_stages()} is more stages than {counted}={layers}"
        return None

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "dualpipev" and self.pipeline == 1:
            raise ValueError("parallel.schedule=dualpipev needs parallel.pipeline of 2 or more")
        return self

    @model_validator(mode="after")
    def _check_expert(self) -> Self:
        if self.data and self.data % self.expert:
            raise ValueError(f"parallel.data={self.data} must be a multiple of parallel.expert={self.expert}")
        return self
