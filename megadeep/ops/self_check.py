"""Runs the native kernels once against the plain formulas, before a run trusts them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.checks import is_rms
from megadeep.ops.dropout import Dropout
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
        mismatch = _first_mismatch(device, width, branch_dtype, norm)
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


def _first_mismatch(device: torch.device, width: int, branch_dtype: torch.dtype, norm: str) -> str:
    for op in (residual_norm_with_copy, skip_norm_with_copy):
        for rate in (0.0, 0.25):
            found, expected = (
                _results(op, device, width, branch_dtype, norm, rate, kernels)
                for kernels in ("native", "torch")
            )
            for name, want in expected.items():
                error = (found[name].float() - want.float()).abs().max().item()
                allowed = _TOLERANCES[want.dtype] * max(want.abs().max().item(), 1.0)
                if not error <= allowed:  # NaN fails too
                    return (
                        f"{op.__name__} at width {width} with a {branch_dtype} branch and dropout {rate}: "
                        f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
                    )
    return ""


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
    kernels: str,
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
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    dropout = Dropout(rate, subkeys(0, torch.arange(rows, device=device)), site=5)
    arguments = {"bias": None, **inputs}
    out, copy = op(**arguments, alpha=_ALPHA, eps=_EPS, dropout=dropout, norm=norm, kernels=kernels)
    upstream = (normal(rows, width), normal(rows, width, dtype=branch_dtype))
    grads = torch.autograd.grad((out, copy), leaves, upstream)
    named_grads = {f"the gradient of {name}": grad for name, grad in zip(inputs, grads, strict=True)}
    return {"the output": out.detach(), "the copy": copy.detach(), **named_grads}
