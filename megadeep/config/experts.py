"""The keys of `model.experts`."""

import math
from statistics import NormalDist
from typing import Literal, Self

from pydantic import Field, model_validator

from megadeep.config.section import NonNegative, Number, Positive, Section

MAX_EXPERTS = 1024
MAX_ACTIVE = 32

# Settings that the same weights can go on under.
FREE_EXPERT_KEYS = {"balance", "balance_rate", "balance_weight", "z_loss"}


class ExpertsConfig(Section):
    count: Positive = Field(ge=2, le=MAX_EXPERTS, description="The routed experts in each mixture layer.")
    active: Positive = Field(le=MAX_ACTIVE, description="How many of them each token goes to (top-k).")
    ffn_hidden: Positive | None = Field(
        None,
        description="The width of one expert; null: the dense feed-forward's width, divided by `active` + "
        "`shared`, and rounded up to a multiple of 8, or of 64 if it is above 512.",
    )
    shared: NonNegative = Field(0, le=MAX_EXPERTS, description="Further experts, which every token goes to.")
    dense_layers: NonNegative = Field(0, description="So many layers at the start of a stack stay dense.")
    every: Positive = Field(1, description="Only every n-th layer is a mixture, counted from 1.")
    scores: Literal["softmax", "sigmoid"] = Field(
        "softmax", description="What turns the router's logits into the experts' scores."
    )
    normalise: bool | None = Field(
        None,
        description="Whether the chosen experts' scores are divided by their sum; null: true, unless "
        "`active` is 1, where that would leave the router no gradient.",
    )
    scale: Number | None = Field(
        None,
        gt=0,
        le=1e6,
        description="A factor on the chosen scores; null: the one that makes them average 1 at the start.",
    )
    balance: Literal["bias", "sequence", "none"] = Field(
        "bias",
        description="How the experts' loads are kept even: by a bias that steers the choice, or by a loss "
        "for each sequence.",
    )
    balance_rate: Number = Field(
        0.05,
        gt=0,
        le=10,
        description="How far one step raises the bias of an expert that got no token, in logits.",
    )
    balance_weight: Number = Field(0.01, gt=0, description="The weight of each layer's loss for a sequence.")
    z_loss: Number = Field(0.0, ge=0, description="The weight of each router's squared log-sum-exp.")

    @model_validator(mode="after")
    def _check_active(self) -> Self:
        if self.active > self.count:
            raise ValueError(f"active={self.active} is more experts than count={self.count}")
        return self

    @property
    def normalises(self) -> bool:
        return self.active > 1 if self.normalise is None else self.normalise

    @property
    def gate_scale(self) -> float:
        """With gates that average 1, the chosen experts are slices of one dense feed-forward.

        The logits start standard normal, and the chosen ones are the upper tail of that distribution.
        """
        if self.scale is not None or self.normalises:
            return self.scale or float(self.active)
        normal, share = NormalDist(), self.active / self.count
        edge = -math.inf if share == 1 else normal.inv_cdf(1 - share)
        if self.scores == "softmax":
            return self.active / normal.cdf(1 - edge)
        return 1 + math.exp(-normal.pdf(edge) / share)

    @property
    def losses(self) -> tuple[str, ...]:
        """The names of the terms that each mixture adds to the loss."""
        return ("balance",) * (self.balance == "sequence") + ("router_z",) * (self.z_loss > 0)

    def mixture_layers(self, layers: int) -> range:
        """The numbers, from 0, of the mixtures in a stack of so many layers."""
        return range(self.dense_layers + (-self.dense_layers - 1) % self.every, layers, self.every)
