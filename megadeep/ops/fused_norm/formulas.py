"""The op in plain PyTorch: its definition, its fallback and the self-check's reference.

Like the kernels, the formulas compute in fp32 and round once, at the end.
"""

from typing import NamedTuple

from torch import Tensor

from megadeep.ops.dropout import Dropout, apply_dropout
from megadeep.ops.norm import normalize, widen


class NormParameters(NamedTuple):
    """The op's parameters, each of the shape [width]."""

    weight: Tensor
    bias: Tensor | None
    branch_bias: Tensor | None


class NormSettings(NamedTuple):
    skip_rule: bool  # α·N(x) + branch, and not N(α·x + branch)
    rms: bool
    alpha: float
    eps: float


def dropped_branch(branch: Tensor, branch_bias: Tensor | None, dropout: Dropout | None) -> Tensor:
    branch = widen(branch)
    if branch_bias is not None:
        branch = branch + branch_bias
    return apply_dropout(branch, dropout)


def add_norm(
    x: Tensor,
    branch: Tensor,
    parameters: NormParameters,
    settings: NormSettings,
    dropout: Dropout | None,
    with_copy: bool,
) -> tuple[Tensor, Tensor | None]:
    """The new stream [..., width] and, `with_copy`, its copy in the branch's dtype where that differs."""
    (weight, bias, branch_bias), (skip_rule, rms, alpha, eps) = parameters, settings
    update = dropped_branch(branch, branch_bias, dropout)
    if skip_rule:
        out = (alpha * normalize(widen(x), weight, bias, eps, rms) + update).to(x.dtype)
    else:
        out = normalize(alpha * widen(x) + update, weight, bias, eps, rms).to(x.dtype)
    return out, out.to(branch.dtype) if with_copy and branch.dtype != x.dtype else None
