"""The op in plain PyTorch: its definition, its fallback and the self-check's reference.

Like the kernels, the formulas compute in fp32 and round once, at the end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.ops.dropout import Dropout, apply_dropout


def widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    weight = weight.to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    if not rms:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    scaled = F.rms_norm(x, weight.shape, weight, eps)
    return scaled if bias is None else scaled + bias


def dropped_branch(branch: Tensor, branch_bias: Tensor | None, dropout: Dropout | None) -> Tensor:
    branch = widen(branch)
    if branch_bias is not None:
        branch = branch + branch_bias
    return apply_dropout(branch, dropout)


def residual_rule(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, alpha: float, eps: float, rms: bool
) -> Tensor:
    return normalize(alpha * widen(x) + update, weight, bias, eps, rms).to(x.dtype)


def skip_rule(
    x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, alpha: float, eps: float, rms: bool
) -> Tensor:
    return (alpha * normalize(widen(x), weight, bias, eps, rms) + update).to(x.dtype)
