"""The section on the optimizer and its learning rates."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from megadeep.config.section import (
    Decay,
    NonNegative,
    Number,
    Options,
    Positive,
    Section,
    Text,
    choices,
    one_of_or_own,
)

Factor = Annotated[Number, Field(ge=0)]
_SCHEDULES = ("constant", "linear", "cosine", "inverse-sqrt", "wsd")


class RateGroup(Section):
    """An entry of `optimizer.groups`."""

    match: Text = Field(min_length=1, description="A glob over whole tensor names.")
    lr_scale: Factor = Field(1.0, description="A factor on these tensors' learning rate.")
    weight_decay: Factor | None = Field(
        None, description="Replaces `optimizer.weight_decay` for them, even for norms and biases."
    )


class OptimizerConfig(Section):
    name: Annotated[str, AfterValidator(one_of_or_own("adamw", "muon"))] = Field(
        "adamw",
        description="`adamw`; `muon`, which trains the layers' matrices and leaves the rest to AdamW; or "
        "your own `megadeep.Optimizer` as `package.module:Class`.",
    )
    lr: Number = Field(ge=0, description="The peak learning rate.")
    min_lr: Factor | None = Field(
        None, description="The learning rate at which the decay ends; null: a hundredth of `lr`."
    )
    warmup_steps: NonNegative = Field(0, description="Steps of learning-rate warm-up.")
    warmup_tokens: NonNegative | None = Field(
        None, description="With `train.tokens`, a warm-up in tokens, which replaces `warmup_steps`."
    )
    initial_lr: Factor = Field(0.0, description="The learning rate from which the warm-up rises.")
    warmup_shape: Literal["linear", "log"] = Field(
        "linear", description="The warm-up rises with the step, or with its logarithm, as DeepSpeed's does."
    )
    schedule: Annotated[str, AfterValidator(one_of_or_own(*_SCHEDULES))] = Field(
        "cosine",
        description=f"The learning-rate schedule after the warm-up: {choices(*_SCHEDULES)}, or your own "
        "`package.module:function`, where `function(step, steps)` is a factor on `lr`.",
    )
    decay_share: Number = Field(
        0.1,
        gt=0,
        le=1,
        description="Under the `wsd` schedule, the share of the run at its end in which the learning rate "
        "decays.",
    )
    decay_shape: Literal["linear", "cosine", "exponential", "1-sqrt"] = Field(
        "linear", description="The shape of the `wsd` schedule's decay."
    )
    decay_steps: Positive | None = Field(
        None,
        description="The step at which the decay ends, like Megatron-LM's `--lr-decay-iters`. Later steps "
        "stay at `min_lr`. null: the run's last step.",
    )
    decay_tokens: Positive | None = Field(None, description="With `train.tokens`, the same in tokens.")
    betas: tuple[Decay, Decay] = Field((0.9, 0.98), description="Decay of Adam's two moments.")
    momentum: Decay = Field(0.95, description="Decay of Muon's Nesterov momentum.")
    eps: Number = Field(1e-8, gt=0, description="Adam's epsilon.")
    weight_decay: Number = Field(
        0.01, ge=0, description="Decoupled weight decay, for all but norms and biases."
    )
    clip_norm: Number = Field(
        1.0, ge=0, description="Gradient clipping: the limit on the global norm; 0: none."
    )
    depth_scaling: Literal["derived", "none", "stored"] = Field(
        "derived",
        description="How each tensor's learning rate is [scaled for depth](scaling.md#settings). `derived` "
        "computes a multiplier for each kind of tensor from α and β. `none` gives all tensors one rate, as "
        "in the DeepNet paper. `stored` keeps the multipliers of the checkpoint that the run continues from.",
    )
    base_hidden: Positive | None = Field(
        None,
        description="The `model.hidden` at which `lr` was tuned. Each tensor's rate is [scaled from that "
        "width](scaling.md#width) to this model's; null: no scaling for width.",
    )
    norm_rate: Factor | None = Field(
        None,
        description="Learning-rate multiplier of the residual stream's norms; null: from `depth_scaling`.",
    )
    branch_rate: Factor | None = Field(
        None,
        description="Learning-rate multiplier of attention and feed-forward; null: from `depth_scaling`.",
    )
    options: Options = Field(
        default_factory=dict, description="Arguments for your own optimizer, which reads `config.options`."
    )
    groups: tuple[RateGroup, ...] = Field(
        (),
        description="Changes the learning rate or weight decay of some tensors. Give a list of `{match: "
        "GLOB, lr_scale: 1, weight_decay: null}`. A tensor takes the last group that matches its full name.",
    )

    @property
    def has_own_class(self) -> bool:
        return ":" in self.name

    @property
    def has_own_schedule(self) -> bool:
        return ":" in self.schedule

    @property
    def final_lr(self) -> float:
        return self.lr / 100 if self.min_lr is None else self.min_lr

    def group_of(self, name: str) -> RateGroup | None:
        """The last of `groups` that matches a tensor's whole name."""
        return next((group for group in reversed(self.groups) if fnmatchcase(name, group.match)), None)

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.final_lr > self.lr:
            raise ValueError(f"optimizer.min_lr={self.min_lr} is above optimizer.lr={self.lr}")
        if self.initial_lr > self.lr:
            raise ValueError(f"optimizer.initial_lr={self.initial_lr} is above optimizer.lr={self.lr}")
        if self.warmup_shape == "log" and self.warmup_tokens is not None:
            raise ValueError(
                "optimizer.warmup_shape=log counts steps, so it takes no optimizer.warmup_tokens"
            )
        return self
