"""The ways in which a branch joins the stream.

`norm` is "layernorm" or "rmsnorm". `kernels` is "native", "torch", or "auto" for native wherever it can run.
"""

import torch
from torch import Tensor

from megadeep.ops import compat, native
from megadeep.ops.backends import native_backend
from megadeep.ops.checks import check_tensors, is_rms
from megadeep.ops.dropout import Dropout, check_dropout
from megadeep.ops.fused_norm import formulas, launch
from megadeep.ops.fused_norm.autograd import apply_fused_norm
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.ops.fused_norm.operator import fused_norm

_TENSORS_WITH_MEMORY = (Tensor, torch.nn.Parameter)


def residual_norm(
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    eps: float = 1e-5,
    *,
    branch_bias: Tensor | None = None,
    dropout: Dropout | None = None,
    norm: str = "layernorm",
    kernels: str = "auto",
) -> Tensor:
    """Returns `N(alpha * x + drop(branch + branch_bias))` in x's dtype: DeepNorm's residual, as one fused op.

    `x` is the residual stream and `branch` is the sublayer's output, both [..., hidden]. `branch` has x's
    dtype, or may be bf16 or fp16 if x is fp32. N is the `norm`, "layernorm" or "rmsnorm", with `weight`,
    `bias` and `eps`. `drop` applies `dropout`, which is a `Dropout` or None.

    `kernels` is "native" for the C++/CUDA kernels, "torch" for plain PyTorch, or "auto" for native wherever
    it can run.
    """
    parameters = NormParameters(weight, bias, branch_bias)
    settings = NormSettings(False, is_rms(norm), alpha, eps)
    return checked_add_norm(x, branch, parameters, settings, dropout, False, kernels)[0]


def skip_norm(
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    eps: float = 1e-6,
    *,
    branch_bias: Tensor | None = None,
    dropout: Dropout | None = None,
    norm: str = "layernorm",
    kernels: str = "auto",
) -> Tensor:
    """Returns `alpha * N(x) + drop(branch + branch_bias)` in x's dtype: the deepnorm-skip rule, as one op.

    The arguments are those of `residual_norm`.
    """
    parameters = NormParameters(weight, bias, branch_bias)
    settings = NormSettings(True, is_rms(norm), alpha, eps)
    return checked_add_norm(x, branch, parameters, settings, dropout, False, kernels)[0]


def residual_norm_with_copy(
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    eps: float = 1e-5,
    *,
    branch_bias: Tensor | None = None,
    dropout: Dropout | None = None,
    norm: str = "layernorm",
    kernels: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Returns the result of `residual_norm` twice: in x's dtype, and in the branch's.

    The copy spares the next sublayer a cast. If the dtypes are equal, both are the same tensor.
    """
    parameters = NormParameters(weight, bias, branch_bias)
    settings = NormSettings(False, is_rms(norm), alpha, eps)
    out, copy = checked_add_norm(x, branch, parameters, settings, dropout, True, kernels)
    return out, out if copy is None else copy


def skip_norm_with_copy(
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    eps: float = 1e-6,
    *,
    branch_bias: Tensor | None = None,
    dropout: Dropout | None = None,
    norm: str = "layernorm",
    kernels: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Returns the result of `skip_norm` twice: in x's dtype, and in the branch's.

    The copy spares the next sublayer a cast. If the dtypes are equal, both are the same tensor.
    """
    parameters = NormParameters(weight, bias, branch_bias)
    settings = NormSettings(True, is_rms(norm), alpha, eps)
    out, copy = checked_add_norm(x, branch, parameters, settings, dropout, True, kernels)
    return out, out if copy is None else copy


def add_branch(
    x: Tensor, branch: Tensor, *, branch_bias: Tensor | None = None, dropout: Dropout | None = None
) -> Tensor:
    """Returns `x + drop(branch + branch_bias)` in x's dtype: a residual sum with no norm, as in Pre-LN."""
    check_tensors(x, branch, None, None, branch_bias)
    return (x + formulas.dropped_branch(branch, branch_bias, dropout)).to(x.dtype)


def checked_add_norm(
    x: Tensor,
    branch: Tensor,
    parameters: NormParameters,
    settings: NormSettings,
    dropout: Dropout | None,
    with_copy: bool,
    kernels: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`formulas.add_norm` for any operands, by the native kernels where they can run."""
    weight, bias, branch_bias = parameters
    if branch is None or weight is None:
        raise TypeError("branch and weight must be tensors, not None")
    check_tensors(x, branch, weight, bias, branch_bias)
    if dropout is not None:
        check_dropout(x, dropout)
    if type(settings.alpha) is not float and isinstance(settings.alpha, Tensor):
        raise TypeError("alpha must be a number; as a tensor it would get no gradient")
    if not _use_native(x, kernels):
        return formulas.add_norm(x, branch, parameters, settings, dropout, with_copy)

    with_copy = with_copy and branch.dtype != x.dtype
    rate, row_keys, site = (0.0, None, 0) if dropout is None or dropout.rate == 0 else dropout
    x, branch = x.contiguous(), branch.contiguous()
    row_keys = None if row_keys is None else row_keys.contiguous()
    parameters = NormParameters(
        weight.float().contiguous(),
        None if bias is None else bias.float().contiguous(),
        None if branch_bias is None else branch_bias.float().contiguous(),
    )
    # A tracer would record the outputs' allocation, and nothing that fills them.
    if type(x) not in _TENSORS_WITH_MEMORY or compat.sees_operators_only():
        out, copy, _, _ = fused_norm(x, branch, *parameters, row_keys, *settings, rate, site, with_copy)
        return out, copy if with_copy else None
    problem = launch.Problem.of(x, branch.dtype, settings, rate, site, False)
    launcher = native_backend(x.device)
    if torch.is_grad_enabled():
        call = row_keys, problem, launcher, with_copy, None
        return apply_fused_norm(x, branch, parameters, *call, *parameters)
    return launch.forward(launcher, problem, x, branch, parameters, row_keys, with_copy, False)[:2]


def _use_native(x: Tensor, kernels: str) -> bool:
    if kernels == "torch":
        return False
    if kernels not in ("auto", "native"):
        raise ValueError(f"kernels must be 'auto', 'native' or 'torch', not {kernels!r}")
    if x.dtype == torch.float64:
        obstacle = "they do not take float64"
    elif compat.in_function_transform():
        obstacle = "they do not run under torch.func transforms or forward-mode differentiation"
    elif compat.in_jit_trace():
        obstacle = "torch.jit.trace cannot see them"
    else:
        obstacle = native.why_unavailable(x.device)
    if obstacle and kernels == "native":
        raise native.KernelsUnavailable(f"the native kernels were asked for, but {obstacle}")
    return not obstacle
