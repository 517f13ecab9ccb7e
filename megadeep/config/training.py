"""The sections that say how a model is trained."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megadeep.config.model import ModelConfig
from megadeep.config.section import ClassName, NonNegative, Number, Positive, Section, UserPath
from megadeep.rules import LrMultipliers

Minutes = Annotated[Number, Field(gt=0)]
Seconds = Annotated[Number, Field(ge=5, le=1e7)]
Factor = Annotated[Number, Field(ge=0)]
Decay = Annotated[Number, Field(ge=0, lt=1)]


def _check_recompute(value: object) -> object:
    if value in ("none", "full") or (isinstance(value, int) and not isinstance(value, bool) and value > 0):
        return value
    raise ValueError("must be none, full, or a whole number n for every n-th layer")


class RunConfig(Section):
    dir: UserPath = Field(description="The run folder. Every rank must see it.")
    seed: NonNegative = Field(0, description="Fixes the initial weights, the data order and dropout.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto: CUDA where torch finds it.")
    kernels: Literal["auto", "native", "torch"] = Field(
        "auto",
        description="Our C++/CUDA kernels, or plain PyTorch. auto: native if it passes its self-check.",
    )
    join_seconds: Seconds = Field(
        600.0, description="The job fails if its ranks have not all joined within this time."
    )
    silence_seconds: Seconds = Field(120.0, description="A rank that is silent this long ends the job.")
    stall_seconds: Seconds = Field(
        1800.0,
        description="The job fails if its start-up, or a step with its validation and save, takes this long.",
    )

    @classmethod
    def by_default(cls) -> Self:
        """For work that has no run folder."""
        return cls.model_validate({"dir": "/"})


class ParallelConfig(Section):
    tensor: Positive = Field(1, description="Tensor-parallel size: ranks that split each layer.")
    pipeline: Positive = Field(1, description="Pipeline-parallel size: stages that split the layers.")
    data: Positive | None = Field(
        None,
        description="Data-parallel size (ZeRO-1); null: the launcher's ranks / (tensor × pipeline), or 1.",
    )
    sequence: bool = Field(
        False, description="Sequence parallelism: tensor ranks also split the residual stream by token."
    )
    schedule: Literal["1f1b", "dualpipev"] = Field(
        "1f1b",
        description="Pipeline schedule. dualpipev puts two stages on a rank: a smaller bubble.",
    )
    recompute: Annotated[Literal["none", "full"] | int, BeforeValidator(_check_recompute)] = Field(
        "none", description="Activation checkpointing: `none`, `full`, or n for every n-th layer."
    )

    @property
    def stages(self) -> int:
        return self.pipeline * (2 if self.schedule == "dualpipev" else 1)

    @property
    def recompute_every(self) -> int:
        return self.recompute if isinstance(self.recompute, int) else int(self.recompute == "full")

    @property
    def splits_tokens(self) -> bool:
        return self.sequence and self.tensor > 1

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "dualpipev" and self.pipeline == 1:
            raise ValueError("parallel.schedule=dualpipev needs parallel.pipeline of 2 or more")
        return self


class TrainConfig(Section):
    steps: NonNegative = Field(description="Optimizer steps; 0 saves the initial weights.")
    global_batch: Positive = Field(description="Sequences per step, whatever the layout.")
    micro_batch: Positive = Field(
        description="Sequences per forward pass on a rank; gradient accumulation makes up `global_batch`."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="auto: bf16 on a GPU that has it, else fp32."
    )
    compile: bool = Field(
        False, description="Compile one layer with `torch.compile`, and run all layers on it."
    )
    deterministic: bool = Field(
        False, description="Use only deterministic GPU kernels, so that a resume is bit-equal. It is slower."
    )
    profile: tuple[Positive, ...] = Field(
        (), description="Steps to trace into `profile/` in the run folder, such as `[5, 6]`."
    )
    label_smoothing: Decay = Field(0.0, description="Share of each target spread over the vocabulary.")
    z_loss: Number = Field(0.0, ge=0, description="Weight of the squared log-sum-exp of the logits.")
    eval_every: NonNegative = Field(0, description="Steps between validation losses; 0: at the end only.")
    stop_after: NonNegative | None = Field(
        None, description="Save and exit 0 once this step is done; the schedule still spans `steps`."
    )
    stop_minutes: Minutes | None = Field(
        None, description="Save and exit 0 after this many minutes, counted from each start."
    )
    callbacks: tuple[ClassName, ...] = Field(
        (), description="Your own `megadeep.Callback` classes, each as `package.module:Class`."
    )
    init_from: UserPath | None = Field(None, description="A new run starts with this checkpoint's weights.")
    branch_from: UserPath | None = Field(
        None,
        description="A new run starts with this checkpoint's weights, optimizer, step and data position.",
    )

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if self.init_from and self.branch_from:
            raise ValueError("train.init_from and train.branch_from cannot both be set")
        return self


class OptimizerConfig(Section):
    lr: Number = Field(ge=0, description="AdamW's peak learning rate.")
    min_lr: Number = Field(0.0, ge=0, description="The learning rate at which the decay ends.")
    warmup_steps: NonNegative = Field(0, description="Steps of linear learning-rate warm-up.")
    schedule: Literal["constant", "linear", "cosine", "inverse-sqrt", "wsd"] = Field(
        "cosine", description="The learning-rate schedule after the warm-up."
    )
    decay_share: Number = Field(
        0.1, gt=0, le=1, description="Under the wsd schedule, the last share of the steps that decays."
    )
    betas: tuple[Decay, Decay] = Field((0.9, 0.98), description="Decay of Adam's two moments.")
    eps: Number = Field(1e-8, gt=0, description="Adam's epsilon.")
    weight_decay: Number = Field(
        0.01, ge=0, description="Decoupled weight decay, for all but norms and biases."
    )
    clip_norm: Number = Field(
        1.0, ge=0, description="Gradient clipping: the limit on the global norm; 0: none."
    )
    depth_scaling: Literal["auto", "none"] = Field(
        "auto",
        description="auto: the rule's learning-rate multipliers for depth; none: as published, without.",
    )
    norm_rate: Factor | None = Field(
        None,
        description="Learning-rate multiplier of the residual stream's norms; null: from `depth_scaling`.",
    )
    branch_rate: Factor | None = Field(
        None,
        description="Learning-rate multiplier of attention and feed-forward; null: from `depth_scaling`.",
    )

    def lr_multipliers(self, model: ModelConfig) -> dict[str, float]:
        """By group of parameters, such as "decoder.stream_norms"."""
        factors = {}
        for depth in model.stacks:
            own = model.rule.lr_multipliers(depth)
            norms, branches = own if self.depth_scaling == "auto" else LrMultipliers()
            factors[f"{depth.stack}.stream_norms"] = norms if self.norm_rate is None else self.norm_rate
            factors[f"{depth.stack}.branches"] = branches if self.branch_rate is None else self.branch_rate
        return factors

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"optimizer.min_lr={self.min_lr} is above optimizer.lr={self.lr}")
        return self


class CheckpointConfig(Section):
    every: NonNegative = Field(1000, description="Steps between saves; 0: at the end and on a stop only.")
    every_minutes: Minutes | None = Field(
        None, description="Also save when this many minutes have passed since the last save."
    )
    keep: Positive = Field(
        3, description="Pruning leaves this many of the newest checkpoints, and the last healthy one."
    )
    keep_every: Positive | None = Field(
        None, description="Multiples of this step are saved as milestones, which are never pruned."
    )
    mode: Literal["auto", "background", "stream"] = Field(
        "auto", description="auto: write from a copy in the background where it fits in memory, else stream."
    )


class MonitorConfig(Section):
    layers_every: NonNegative = Field(100, description="Steps between entries in `layers.jsonl`; 0: none.")
    on_spike: Literal["rollback", "stop", "ignore"] = Field(
        "rollback", description="What follows a loss spike that has harmed the model."
    )
    tensorboard: bool = Field(False, description="Also log to `tensorboard/` in the run folder.")
    wandb: str | None = Field(None, min_length=1, description="Also log to this Weights & Biases project.")
