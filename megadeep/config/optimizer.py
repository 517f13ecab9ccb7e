"""The section on the optimizer and its learning rates."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megadeep.config.section import Decay, NonNegative, Number, Positive, Section

Factor = Annotated[Number, Field(ge=0)]
OptimizerName = Literal["adamw", "muon"]


class OptimizerConfig(Section):
    name: OptimizerName = Field(
        "adamw", description="muon trains the layers' matrices with Muon, and the rest with AdamW."
    )
    lr: Number = Field(ge=0, description="The peak learning rate.")
    min_lr: Factor | None = Field(
        None, description="The learning rate at which the decay ends; null: a hundredth of `lr`."
    )
    warmup_steps: NonNegative = Field(0, description="Steps of linear learning-rate warm-up.")
    warmup_tokens: NonNegative | None = Field(
        None, description="With `train.tokens`, a warm-up in tokens, which replaces `warmup_steps`."
    )
    schedule: Literal["constant", "linear", "cosine", "inverse-sqrt", "wsd"] = Field(
        "cosine", description="The learning-rate schedule after the warm-up."
    )
    decay_share: Number = Field(
        0.1, gt=0, le=1, description="Under the wsd schedule, the last share of the run that decays."
    )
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
        description="Learning-rate multipliers for depth. derived: for each role, from α and β; none: one "
        "rate, as published; stored: those in the checkpoint that the run goes on from.",
    )
    base_hidden: Positive | None = Field(
        None, description="The `model.hidden` at which `lr` was tuned; null: this model's."
    )
    norm_rate: Factor | None = Field(
        None,
        description="Learning-rate multiplier of the residual stream's norms; null: from `depth_scaling`.",
    )
    branch_rate: Factor | None = Field(
        None,
        description="Learning-rate multiplier of attention and feed-forward; null: from `depth_scaling`.",
    )

    @property
    def final_lr(self) -> float:
        return self.lr / 100 if self.min_lr is None else self.min_lr

    def optimizer_of(self, is_layer_matrix: bool) -> OptimizerName:
        """Which optimizer trains a tensor."""
        return self.name if is_layer_matrix else "adamw"

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.final_lr > self.lr:
            raise ValueError(f"optimizer.min_lr={self.min_lr} is above optimizer.lr={self.lr}")
        return self
