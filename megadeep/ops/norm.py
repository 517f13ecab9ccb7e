"""A norm on its own, as Pre-LN and the end of a stack use it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.ops.apex import apex_runs_on
from megadeep.ops.checks import check_tensors, is_rms


def widen(x: Tensor) -> Tensor:
    """Casts x to fp32, unless it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    weight = weight.to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    if not rms:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    scaled = F.rms_norm(x, weight.shape, weight, eps)
    return scaled if bias is None else scaled + bias


def plain_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, norm: str = "layernorm") -> Tensor:
    """Returns the norm of x over its last dimension, in x's dtype. `norm` is "layernorm" or "rmsnorm".

    It uses Apex's fused norm where that can run, and PyTorch's otherwise.
    """
    rms = is_rms(norm)
    check_tensors(x, None, weight, bias, None)
    # The compiler fuses PyTorch's norm with its neighbours, and Apex would launch an empty grid for no rows.
    use_apex = not torch.compiler.is_compiling() and apex_runs_on(x.device) and x.numel() > 0
    run = _apex_normalize if use_apex else normalize
    return run(widen(x), weight, bias, eps, rms).to(x.dtype)


def _apex_normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine

    weight = weight.to(x.dtype)
    # Under autocast Apex would round the stream to 16 bits first.
    with torch.autocast(x.device.type, enabled=False):
        if rms:
            scaled = fused_rms_norm_affine(x, weight, weight.shape, eps)
            return scaled if bias is None else scaled + bias
        bias = torch.zeros_like(weight) if bias is None else bias.to(x.dtype)
        return fused_layer_norm_affine(x, weight, bias, weight.shape, eps)
