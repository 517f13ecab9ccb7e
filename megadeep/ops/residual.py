"""The ways in which a branch joins the stream.

`norm` is "layernorm" or "rmsnorm". `kernels` is "native", "torch", or "auto" for native wherever it can run.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from megadeep.ops import formulas, launch, native
from megadeep.ops.checks import check_tensors, is_rms
from megadeep.ops.dropout import Dropout, check_dropout
from megadeep.ops.eager import apply_fused_norm
from megadeep.ops.traced import fused_norm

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
    """N(alpha * x + drop(branch + branch_bias)), in x's dtype."""
    return _run("residual", False, x, branch, weight, bias, alpha, eps, branch_bias, dropout, norm, kernels)[
        0
    ]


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
    """alpha * N(x) + drop(branch + branch_bias), in x's dtype."""
    return _run("skip", False, x, branch, weight, bias, alpha, eps, branch_bias, dropout, norm, kernels)[0]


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
    """`residual_norm`, and its result in the branch's dtype: the same tensor if the dtypes are equal."""
    return _run("residual", True, x, branch, weight, bias, alpha, eps, branch_bias, dropout, norm, kernels)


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
    """`skip_norm`, and its result in the branch's dtype: the same tensor if the dtypes are equal."""
    return _run("skip", True, x, branch, weight, bias, alpha, eps, branch_bias, dropout, norm, kernels)


def add_branch(
    x: Tensor, branch: Tensor, *, branch_bias: Tensor | None = None, dropout: Dropout | None = None
) -> Tensor:
    """x + drop(branch + branch_bias), in x's dtype."""
    check_tensors(x, branch, None, None, branch_bias)
    return (x + formulas.dropped_branch(branch, branch_bias, dropout)).to(x.dtype)


def _run(
    rule: str,
    with_copy: bool,
    x: Tensor,
    branch: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    alpha: float,
    eps: float,
    branch_bias: Tensor | None,
    dropout: Dropout | None,
    norm: str,
    kernels: str,
) -> tuple[Tensor, Tensor]:
    """Returns the stream and its copy, or the stream twice where no copy is needed."""
    skip_rule, rms = rule == "skip", is_rms(norm)
    if branch is None or weight is None:
        raise TypeError("branch and weight must be tensors, not None")
    check_tensors(x, branch, weight, bias, branch_bias)
    if dropout is not None:
        check_dropout(x, dropout)
    if type(alpha) is not float and isinstance(alpha, Tensor):
        raise TypeError("alpha must be a number; as a tensor it would get no gradient")
    with_copy = with_copy and branch.dtype != x.dtype

    if not _use_native(x, kernels):
        formula = formulas.skip_rule if skip_rule else formulas.residual_rule
        out = formula(x, formulas.dropped_branch(branch, branch_bias, dropout), weight, bias, alpha, eps, rms)
        return out, out.to(branch.dtype) if with_copy else out

    rate, row_keys, site = (0.0, None, 0) if dropout is None or dropout.rate == 0 else dropout
    settings = (skip_rule, rms, alpha, eps, rate, site)
    x, branch, weight = x.contiguous(), branch.contiguous(), weight.float().contiguous()
    if bias is not None:
        bias = bias.float().contiguous()
    if branch_bias is not None:
        branch_bias = branch_bias.float().contiguous()
    if row_keys is not None:
        row_keys = row_keys.contiguous()
    # A tracer sees only operators: it would record the outputs' allocation, and nothing that fills them.
    if type(x) not in _TENSORS_WITH_MEMORY or is_compiling() or torch._C._len_torch_dispatch_stack():
        out, copy, _, _ = fused_norm(x, branch, weight, bias, branch_bias, row_keys, *settings, with_copy)
        return out, copy if with_copy else out
    problem = launch.describe(x, branch.dtype, settings)
    if torch.is_grad_enabled():
        result = apply_fused_norm(x, branch, weight, bias, branch_bias, row_keys, problem, with_copy)
        return result if with_copy else (result, result)
    out, copy, _, _ = launch.forward(
        problem, x, branch, weight, bias, branch_bias, row_keys, with_copy, False
    )
    return out, out if copy is None else copy


def _use_native(x: Tensor, kernels: str) -> bool:
    if kernels == "torch":
        return False
    if kernels not in ("auto", "native"):
        raise ValueError(f"kernels must be 'auto', 'native' or 'torch', not {kernels!r}")
    if x.dtype == torch.float64:
        obstacle = "they do not take float64"
    elif torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        obstacle = "they do not run under torch.func transforms or forward-mode differentiation"
    elif torch._C._get_tracing_state():
        obstacle = "torch.jit.trace cannot see them"
    else:
        obstacle = native.why_unavailable(x.device)
    if obstacle and kernels == "native":
        raise native.KernelsUnavailable(f"the native kernels were asked for, but {obstacle}")
    return not obstacle
