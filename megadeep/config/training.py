"""The sections on the run, its steps, its checkpoints and its monitoring."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megadeep.config.section import (
    ClassName,
    Decay,
    NonNegative,
    Number,
    PathOrUrl,
    Positive,
    Section,
    Text,
    UserPath,
)

Minutes = Annotated[Number, Field(gt=0)]
Seconds = Annotated[Number, Field(ge=5, le=1e7)]


class RunConfig(Section):
    dir: UserPath = Field(
        description="The folder for the run's checkpoints and logs. Every rank must be able to reach it."
    )
    seed: NonNegative = Field(0, description="Fixes the initial weights, the data order and dropout.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where the run trains. `auto` uses CUDA if PyTorch finds it."
    )
    kernels: Literal["auto", "native", "torch"] = Field(
        "auto",
        description="`native` is megadeep's C++/CUDA kernels, and `torch` is plain PyTorch. `auto` uses the "
        "native ones if they pass their self-check.",
    )
    attention: Literal["auto", "cudnn", "flash", "efficient"] = Field(
        "auto",
        description="The [attention kernel on a GPU](kernels.md#choosing-the-kernel). With `auto`, PyTorch "
        "chooses.",
    )
    join_seconds: Seconds = Field(
        600.0, description="The job fails if its ranks have not all joined within this time."
    )
    silence_seconds: Seconds = Field(
        120.0, description="The job fails if a rank sends no heartbeat for this long."
    )
    stall_seconds: Seconds = Field(
        1800.0,
        description="The job fails if its start-up, or a step with its validation and save, takes this long.",
    )

    @classmethod
    def by_default(cls) -> Self:
        """Returns the default settings, for a command that has no run folder."""
        return cls.model_validate({"dir": "/"})


class TrainConfig(Section):
    steps: NonNegative | None = Field(
        None, description="Optimizer steps; 0 saves the initial weights. Give this or `tokens`."
    )
    tokens: Positive | None = Field(
        None,
        description="The run's length in tokens, in place of `steps`. Each sequence counts as `data.seq_len` "
        "tokens, and the learning-rate schedule then counts tokens too.",
    )
    global_batch: Positive = Field(description="Sequences per step, whatever the layout.")
    micro_batch: Positive = Field(
        description="Sequences per forward pass on a rank; gradient accumulation makes up `global_batch`."
    )
    precision: Literal["auto", "fp32", "bf16", "fp8"] = Field(
        "auto",
        description="The precision of the passes. `auto` is bf16 on a GPU that supports it, and fp32 "
        "otherwise. [`fp8`](fp8.md) is bf16 with the layers' forward and input-gradient GEMMs in FP8.",
    )
    compile: bool = Field(
        False,
        description="Compile the layers with `torch.compile`. Layers of the same shape share one compiled "
        "graph.",
    )
    cuda_graphs: bool = Field(
        False, description="Replay the layers' passes as CUDA graphs, which saves the host's time on a GPU."
    )
    deterministic: bool = Field(
        False, description="Use only deterministic GPU kernels, so that a resume is bit-equal. It is slower."
    )
    profile: tuple[Positive, ...] = Field(
        (), description="Steps to trace into `profile/` in the run folder, such as `[5, 6]`."
    )
    label_smoothing: Decay = Field(
        0.0, description="Label smoothing: the share of each target that is spread over the vocabulary."
    )
    z_loss: Number = Field(
        0.0, ge=0, description="The weight of the z-loss, which is the squared log-sum-exp of the logits."
    )
    loss_class: ClassName | None = Field(
        None,
        description="[Your own `megadeep.Loss`](python.md#a-loss-of-your-own), as `package.module:Class`; "
        "null: the cross-entropy.",
    )
    freeze: tuple[Text, ...] = Field(
        (),
        description="Tensors that do not train, as globs over their full names, such as "
        "`decoder.layers.[0-3].*`.",
    )
    benchmarks: dict[Annotated[Text, Field(min_length=1)], UserPath] = Field(
        default_factory=dict,
        description="[Multiple-choice JSONL files](python.md#benchmarks), as `{NAME: PATH}`. Each is scored "
        "at every validation, and logged as `benchmark/NAME`.",
    )
    eval_every: NonNegative = Field(
        0, description="Steps between validations, with their benchmarks; 0: at the end only."
    )
    stop_after: NonNegative | None = Field(
        None, description="Save and exit 0 once this step is done; the schedule still spans the whole run."
    )
    stop_minutes: Minutes | None = Field(
        None, description="Save and exit 0 after this many minutes, counted from each start."
    )
    callbacks: tuple[ClassName, ...] = Field(
        (), description="Your own `megadeep.Callback` classes, each as `package.module:Class`."
    )
    init_from: PathOrUrl | None = Field(None, description="A new run starts with this checkpoint's weights.")
    init_partial: bool = Field(
        False,
        description="If true, `train.init_from` loads only the tensors that match by name and shape, and the "
        "others start from `run.seed`.",
    )
    branch_from: PathOrUrl | None = Field(
        None,
        description="A new run starts with this checkpoint's weights, optimizer, step and data position.",
    )

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if self.init_from and self.branch_from:
            raise ValueError("train.init_from and train.branch_from cannot both be set")
        return self

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is None and self.tokens is None:
            raise ValueError("train.steps is required, or else train.tokens")
        if self.steps is not None and self.tokens is not None:
            raise ValueError("train.steps and train.tokens cannot both be set")
        return self

    @property
    def length_key(self) -> str:
        return "train.steps" if self.tokens is None else "train.tokens"

    @property
    def length(self) -> str:
        """The setting that ends the run, for messages."""
        return f"{self.length_key}={self.tokens or self.steps}"


class CheckpointConfig(Section):
    every: NonNegative = Field(1000, description="Steps between saves; 0: at the end and on a stop only.")
    every_minutes: Minutes | None = Field(
        None, description="Also save when this many minutes have passed since the last save."
    )
    keep: Positive = Field(
        3, description="How many of the newest checkpoints are kept, besides those of `keep_every`."
    )
    keep_every: Positive | None = Field(
        None, description="A checkpoint is also saved at each multiple of this step, and is never pruned."
    )
    mode: Literal["auto", "background", "stream"] = Field(
        "auto",
        description="`background` copies the state in memory, and writes it while training continues. "
        "`stream` writes it directly while training waits. `auto` saves in the background if the copy fits.",
    )
    mirror: PathOrUrl | None = Field(
        None, description="An fsspec URL, such as `s3://bucket/run`, that gets a copy of each checkpoint."
    )
    mirror_seconds: Seconds = Field(
        60.0, description="How long a job waits for the mirror when it starts, or when a signal stops it."
    )


class MonitorConfig(Section):
    layers_every: NonNegative = Field(100, description="Steps between entries in `layers.jsonl`; 0: none.")
    on_spike: Literal["rollback", "stop", "ignore"] = Field(
        "rollback",
        description="What the run does after a [loss spike](monitoring.md#spikes) that has harmed the model.",
    )
    tensorboard: bool = Field(False, description="Also log to `tensorboard/` in the run folder.")
    wandb: str | None = Field(None, min_length=1, description="Also log to this Weights & Biases project.")
