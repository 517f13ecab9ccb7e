"""The section on the optimizer and its learning rates."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megadeep.config.model import ModelConfig
from megadeep.config.section import Decay, NonNegative, Number, Section
from megadeep.rules import LrMultipliers

Factor = Annotated[Number, Field(ge=0)]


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
