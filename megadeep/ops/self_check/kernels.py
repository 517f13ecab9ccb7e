"""Checks the extension's kernels against the plain formulas."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from megadeep.ops import native
from megadeep.ops.attention import Heads, Pattern
from megadeep.ops.backends import Backend, native_backend
from megadeep.ops.checks import is_rms
from megadeep.ops.compat import torch_defaults
from megadeep.ops.dropout import Dropout
from megadeep.ops.fused_norm import formulas
from megadeep.ops.fused_norm.api import checked_add_norm
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.ops.recomputing import origin_of
from megadeep.ops.self_check.comparing import first_difference
from megadeep.ops.self_check.elementwise import elementwise_results
from megadeep.ops.self_check.experts import first_grouped_mismatch, first_routing_mismatch
from megadeep.ops.self_check.streams import first_streams_mismatch
from megadeep.rng import subkeys

_ROWS = 67  # several groups of rows, and a multiple of no block size
_MOST_STREAMS = 4  # The kernels take the streams in turn, so more would show nothing new.
_ALPHA = 3.0
_EPS = 1e-2  # keeps rows of one or two columns well conditioned


class KernelStatus(NamedTuple):
    """The result of `check_kernels`.

    Attributes:
        backend: The kernels that this rank can use, "native" or "torch".
        reason: A description of the native kernels, or the reason why they are not used.
        self_check: One of "passed", "failed: …" and "not run".
    """

    backend: native.KernelKind
    reason: str
    self_check: str


@torch_defaults()
def check_kernels(
    device: torch.device | str,
    width: int,
    branch_dtype: torch.dtype,
    requested: str,
    norm: str = "layernorm",
    streams: int = 1,
    experts: int = 0,
) -> KernelStatus:
    """Compares the native kernels with plain PyTorch on a device, and returns a `KernelStatus`.

    It checks an fp32 residual stream of this `width`, with a branch in `branch_dtype`. `requested` is "auto",
    "native" or "torch", and "torch" skips the check. A failed check is returned and not raised, so that all
    ranks can decide together what to run. With `streams` above 1, it also checks the op for that many.
    With `experts` above 0, it also checks the kernels that route tokens to that many.
    """
    if requested not in ("auto", "native", "torch"):
        raise ValueError(f"kernels must be 'auto', 'native' or 'torch', not {requested!r}")
    if requested == "torch":
        return KernelStatus("torch", "plain PyTorch was asked for", "not run")
    device = native.with_index(device)
    if obstacle := native.why_unavailable(device):
        return KernelStatus("torch", obstacle, "not run")
    try:
        mismatch = first_norm_mismatch(device, width, branch_dtype, norm)
        if not mismatch and branch_dtype in native.IS_BFLOAT16:
            mismatch = first_elementwise_mismatch(device, branch_dtype)
            if not mismatch and streams > 1:
                shape = _rows_to_check(device, width), min(streams, _MOST_STREAMS), width
                mismatch = first_streams_mismatch(device, shape, branch_dtype, is_rms(norm))
            if not mismatch and device.type == "cpu":
                mismatch = _first_branch_mismatch(device, branch_dtype)
            if not mismatch and experts:
                mismatch = first_routing_mismatch(device, experts, width, branch_dtype)
            if not mismatch and experts and device.type == "cpu":
                mismatch = first_grouped_mismatch(native_backend(device), branch_dtype)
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
    # Each with the dtype in which it saves the normalised rows.
    runs: dict[Callable[..., Any], torch.dtype] = {partial(checked_add_norm, kernels="native"): torch.float32}
    if branch_dtype in native.IS_BFLOAT16:
        runs[native_backend(device).add_norm] = branch_dtype
        if width > 1:  # A single column's gradient cancels, and leaves only the saved output's rounding.
            runs[partial(_add_norm_sharing, native_backend(device))] = branch_dtype
    drawn = _draw(device, width, branch_dtype, is_rms(norm))
    for skip_rule, rate in product((False, True), (0.0, 0.25)):
        settings = NormSettings(skip_rule, is_rms(norm), _ALPHA, _EPS)
        results = partial(_norm_results, drawn, settings, rate)
        expected, name = results(formulas.add_norm), "skip_norm" if skip_rule else "residual_norm"
        for run, least in runs.items():
            if mismatch := first_difference(results(run), expected, least):
                return f"{name} at width {width} with a {branch_dtype} branch and dropout {rate}: {mismatch}"
    return ""


def _add_norm_sharing(backend: Backend, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    """The op as selective recomputation runs it, from `add_norm`'s arguments."""
    return backend.add_norm_sharing(*arguments[:-1])


@torch.inference_mode(False)
@torch.enable_grad()
def first_elementwise_mismatch(device: torch.device, dtype: torch.dtype) -> str:
    found, expected = (elementwise_results(each, dtype) for each in (native_backend(device), Backend(device)))
    return first_difference(found, expected, dtype)


@torch.inference_mode(False)
@torch.enable_grad()
def _first_branch_mismatch(device: torch.device, dtype: torch.dtype) -> str:
    """Checks the GEMM and attention kernels that only a CPU has, and describes the first mismatch."""
    generator, heads = torch.Generator().manual_seed(0), Heads(queries=4, keys=2, width=20)
    x, upstream = (torch.randn(2 * _ROWS, width, generator=generator).to(dtype) for width in (160, 80))
    weight, whole = x[:16] / 16, Pattern(2, None, causal=False)

    def results(backend: Backend) -> dict[str, Tensor]:
        gemms, leaf = backend.gemms(weight), x.detach().requires_grad_()
        out = backend.attention(leaf, None, heads, Pattern(2, None, causal=True))
        of_weight, rows = torch.ones(weight.shape), gemms.output(x, weight, None)
        gemms.add_gradients(rows, x, of_weight, None)
        return {
            "a GEMM": rows,
            "its input's gradient": gemms.input_gradient(rows, weight, dtype),
            "its weight's gradient": of_weight,
            "attention": out.detach(),
            "attention's gradient": torch.autograd.grad(out, leaf, upstream)[0],
            "a single query's attention": backend.attention(upstream[:2], x[:, :80].clone(), heads, whole),
        }

    return first_difference(results(native_backend(device)), results(Backend(device)), dtype)


def _rows_to_check(device: torch.device, width: int) -> int:
    """Returns how many rows to check.

    On a GPU there are enough that each block of the backward kernel sums over several, as in training.
    """
    if device.type != "cuda":
        return _ROWS
    rows_per_multiprocessor = min(
        16, -(-16384 // width)
    )  # at least as many as csrc/cuda/shape.h runs at once
    return (
        2 * torch.cuda.get_device_properties(device).multi_processor_count * rows_per_multiprocessor + _ROWS
    )


def _draw(device: torch.device, width: int, branch_dtype: torch.dtype, rms: bool) -> dict[str, Tensor]:
    """The op's inputs and its outputs' gradients. Drawing takes longer than a GPU's part of the check."""
    rows = _rows_to_check(device, width)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    drawn = {"x": normal(rows, width), "branch": normal(rows, width, dtype=branch_dtype)}
    drawn |= {name: normal(width) for name in NormParameters._fields if name != "bias" or not rms}
    return drawn | {"of_output": normal(rows, width), "of_copy": normal(rows, width, dtype=branch_dtype)}


@torch.inference_mode(False)
@torch.enable_grad()
def _norm_results(
    drawn: dict[str, Tensor],
    settings: NormSettings,
    rate: float,
    run: Callable[..., tuple[Tensor, Tensor | None]],
) -> dict[str, Tensor]:
    inputs = {name: values.clone() for name, values in drawn.items()}  # A kernel may overwrite them.
    upstream = inputs.pop("of_output"), inputs.pop("of_copy")
    rows, device = len(inputs["x"]), inputs["x"].device
    for leaf in inputs.values():
        leaf.requires_grad_().grad = torch.ones_like(leaf)  # which the backward pass must add to
    parameters = NormParameters(inputs["weight"], inputs.get("bias"), inputs["branch_bias"])
    dropout = Dropout(rate, subkeys(0, torch.arange(rows, device=device)), site=5) if rate else None
    out, copy = run(inputs["x"], inputs["branch"], parameters, settings, dropout, True)
    copy = out if copy is None else copy
    torch.autograd.backward((out, copy), upstream)
    named_grads = {f"the gradient of {name}": cast(Tensor, leaf.grad) for name, leaf in inputs.items()}
    recompute, source = origin_of(copy)
    copies = {"the copy": copy.detach(), "the recomputed copy": recompute(source).detach()}
    return {"the output": out.detach(), **copies, **named_grads}
