"""Runs the native kernels once against the plain formulas, before a run trusts them."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from megadeep.ops import native
from megadeep.ops.activations import find_activation
from megadeep.ops.attention import Heads, Pattern, attention
from megadeep.ops.checks import is_rms
from megadeep.ops.direct import direct_norm
from megadeep.ops.dropout import Dropout
from megadeep.ops.linear import GENERAL, OWN
from megadeep.ops.residual import residual_norm_with_copy, skip_norm_with_copy
from megadeep.rng import subkeys

_ROWS = 67  # several groups of rows, and a multiple of no block size
_ALPHA = 3.0
_EPS = 1e-2  # keeps rows of one or two columns well conditioned
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class KernelStatus(NamedTuple):
    backend: native.Backend
    """What this rank can use."""
    reason: str
    self_check: str
    """One of "passed", "failed: …" and "not run"."""


def check_kernels(
    device: torch.device | str, width: int, branch_dtype: torch.dtype, requested: str, norm: str = "layernorm"
) -> KernelStatus:
    """Checks the kernels for an fp32 stream. A failure is reported, not raised: the ranks decide together."""
    if requested not in ("auto", "native", "torch"):
        raise ValueError(f"kernels must be 'auto', 'native' or 'torch', not {requested!r}")
    if requested == "torch":
        return KernelStatus("torch", "plain PyTorch was asked for", "not run")
    device = native.with_index(device)
    if obstacle := native.why_unavailable(device):
        return KernelStatus("torch", obstacle, "not run")
    try:
        mismatch = first_norm_mismatch(device, width, branch_dtype, norm)
        if not mismatch and device.type == "cpu" and branch_dtype in native.IS_BFLOAT16:
            mismatch = _first_branch_mismatch(branch_dtype)
    except RuntimeError as error:
        mismatch = str(error)
    if mismatch:
        reason = f"the native kernels failed their self-check: {mismatch}"
        return KernelStatus("torch", reason, f"failed: {mismatch}")
    return KernelStatus("native", _describe(device), "passed")


def _describe(device: torch.device) -> str:
    info = native.build_info()
    if device.type == "cuda":
        return f"CUDA kernels built for {', '.join(info['cuda_architectures'])}"
    threading = "OpenMP" if info["openmp"] else "one thread (built without OpenMP)"
    return f"C++ kernels with {info['vector_instructions']} instructions and {threading}"


def first_norm_mismatch(device: torch.device, width: int, branch_dtype: torch.dtype, norm: str) -> str:
    for op, rate in product((residual_norm_with_copy, skip_norm_with_copy), (0.0, 0.25)):
        results = partial(_results, op, device, width, branch_dtype, norm, rate)
        expected, case = results("torch"), f"{op.__name__} at width {width} with a {branch_dtype} branch"
        routes = {"native": torch.float32}
        if branch_dtype in native.IS_BFLOAT16:
            routes["direct"] = branch_dtype  # The trainer's, which saves the normalised rows in that dtype.
        for route, least in routes.items():
            if mismatch := _first_difference(results(route), expected, least):
                return f"{case} and dropout {rate}: {mismatch}"
    return ""


def _first_difference(found: dict[str, Tensor], expected: dict[str, Tensor], least: torch.dtype) -> str:
    for name, want in expected.items():
        error = (found[name].float() - want.float()).abs().max().item()
        allowed = max(_TOLERANCES[want.dtype], _TOLERANCES[least]) * max(want.abs().max().item(), 1.0)
        if not error <= allowed:  # NaN fails too
            return f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
    return ""


@torch.inference_mode(False)
@torch.enable_grad()
def _first_branch_mismatch(dtype: torch.dtype) -> str:
    """Of the kernels that only a CPU has."""
    generator, heads = torch.Generator().manual_seed(0), Heads(queries=4, keys=2, width=20)
    x, upstream = (torch.randn(2 * _ROWS, width, generator=generator).to(dtype) for width in (160, 80))

    whole = Pattern(2, None, causal=False)

    def results(fused: bool) -> dict[str, Tensor]:
        gelu, leaf = find_activation("gelu", fused), x.detach().requires_grad_()
        out = attention(leaf, None, heads, Pattern(2, None, causal=True), fused)
        weight, route = nn.Parameter(x[:16] / 16), OWN if fused else GENERAL
        weight.grad_dtype = torch.float32
        weight.grad, rows = torch.ones(weight.shape), route.output(x, weight.detach(), None)
        route.add_gradients(rows, x, weight, None)
        return {
            "a product": rows,
            "its input's gradient": route.input_gradient(rows, weight.detach(), dtype),
            "its weight's gradient": weight.grad,
            "attention": out.detach(),
            "attention's gradient": torch.autograd.grad(out, leaf, upstream)[0],
            "a single query's attention": attention(upstream[:2], x[:, :80].clone(), heads, whole, fused),
            "GELU": gelu.kernel(x),
            "GELU's gradient": gelu.redo(x, x.flip(0))[1],
        }

    return _first_difference(results(True), results(False), dtype)


def _rows_to_check(device: torch.device, width: int) -> int:
    """On a GPU, enough that each block of the backward kernel sums over several rows, as in training."""
    if device.type != "cuda":
        return _ROWS
    rows_per_multiprocessor = min(
        16, -(-16384 // width)
    )  # at least as many as csrc/cuda/shape.h runs at once
    return (
        2 * torch.cuda.get_device_properties(device).multi_processor_count * rows_per_multiprocessor + _ROWS
    )


@torch.inference_mode(False)
@torch.enable_grad()
def _results(
    op: Callable[..., tuple[Tensor, Tensor]],
    device: torch.device,
    width: int,
    branch_dtype: torch.dtype,
    norm: str,
    rate: float,
    route: str,
) -> dict[str, Tensor]:
    rows = _rows_to_check(device, width)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    inputs = {
        "x": normal(rows, width),
        "branch": normal(rows, width, dtype=branch_dtype),
        "weight": normal(width),
        "branch_bias": normal(width),
    }
    if not is_rms(norm):
        inputs["bias"] = normal(width)
    for leaf in inputs.values():
        leaf.requires_grad_().grad = torch.ones_like(leaf)  # which the backward pass must add to
    dropout = Dropout(rate, subkeys(0, torch.arange(rows, device=device)), site=5)
    if route == "direct":
        settings = op is skip_norm_with_copy, is_rms(norm), _ALPHA, _EPS, rate, dropout.site
        parameters, keys = (inputs["weight"], inputs.get("bias"), inputs["branch_bias"]), dropout.row_keys
        out, copy = direct_norm(
            inputs["x"], inputs["branch"], parameters, keys if rate else None, settings, True
        )
    else:
        out, copy = op(
            **{"bias": None, **inputs}, alpha=_ALPHA, eps=_EPS, dropout=dropout, norm=norm, kernels=route
        )
    torch.autograd.backward((out, copy), (normal(rows, width), normal(rows, width, dtype=branch_dtype)))
    named_grads = {f"the gradient of {name}": cast(Tensor, leaf.grad) for name, leaf in inputs.items()}
    return {"the output": out.detach(), "the copy": copy.detach(), **named_grads}
