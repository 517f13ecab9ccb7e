"""The smallest example of DeepNorm."""

from torch import nn

from megadeep.nn.beta import apply_beta
from megadeep.nn.checks import check_positive
from megadeep.nn.wrapper import DeepNorm


class DeepNormBlock(DeepNorm):
    """`alpha * norm(x) + sublayer(x)`, the deepnorm-skip rule, around Linear, GELU, Linear.

    Both weights start as PyTorch's default times `init_scale`.
    """

    def __init__(self, d_model: int, alpha: float, init_scale: float) -> None:
        check_positive("d_model", d_model)
        check_positive("init_scale", init_scale)
        sublayer = nn.Sequential(nn.Linear(d_model, d_model), nn.GELU(), nn.Linear(d_model, d_model))
        super().__init__(sublayer, d_model, alpha, rule="deepnorm-skip")
        apply_beta(self, init_scale)
