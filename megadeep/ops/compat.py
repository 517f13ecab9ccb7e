"""Every private or version-dependent part of PyTorch that the ops and layers use. It covers 2.8 and newer."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _from_dlpack as from_dlpack
from torch._C._profiler import _RecordFunctionFast as profile_label  # at a twentieth of the usual cost
from torch.autograd import forward_ad
from torch.overrides import _len_torch_function_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

__all__ = ["from_dlpack", "profile_label"]
F = TypeVar("F", bound=Callable[..., Any])

# Renamed in 2.13, where the old names warn.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
# Its public wrapper walks the lists in Python, and wants a step count of its own for each tensor.
fused_adamw: Callable[..., None] = torch._fused_adamw_


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Inside it, torch has the defaults that it starts with, whatever the caller has set.

    Those are fp32, the CPU, gradients on, and no autocast.
    """
    modes = [_pop_mode() for _ in range(_len_torch_function_stack())][::-1]
    kept, dtype = [mode for mode in modes if not isinstance(mode, DeviceContext)], torch.get_default_dtype()
    with ExitStack() as undo:
        undo.callback(lambda: list(map(_push_mode, modes)))
        for mode in kept:
            _push_mode(mode)
            undo.callback(_pop_mode)
        undo.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device, enabled=False))
        yield


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its wrapper for torch.func, which costs more than a small input's kernels."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_to_compiler(function: F) -> F:
    """Marks a function like `torch.compiler.assume_constant_result`, without the compiler's slow import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def many_recompilations(function: F, limit: int) -> F:
    """Lets a compiled function keep up to `limit` graphs."""
    return torch._dynamo.config.patch(recompile_limit=limit)(function)


@contextmanager
def compiled_apart(tag: str) -> Iterator[None]:
    """Keeps the graphs compiled inside it apart from all others, for a setting that the caches ignore."""
    config = import_module("torch.compiler.config")

    def forget_graphs() -> None:
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    forget_graphs()
    try:
        with config.patch(cache_key_tag=config.cache_key_tag + tag):  # for the cache on disk
            yield
    finally:
        forget_graphs()


_ABANDONED_GRAPHS: list[torch.cuda.CUDAGraph] = []


def abandon_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Cleans up after `capture_end` has raised.

    Older allocators go on waiting for the capture to end, and keep a pointer to the graph.
    """
    _ABANDONED_GRAPHS.append(graph)
    with suppress(RuntimeError):  # Newer ones have stopped.
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def sees_operators_only() -> bool:
    """Whether a tracer is at work, which would miss whatever does not pass through PyTorch's dispatcher."""
    return torch.compiler.is_compiling() or bool(torch._C._len_torch_dispatch_stack())


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_jit_trace() -> bool:
    return bool(torch._C._get_tracing_state())


MOST_SEQUENCES = 65_535  # of a variable-length attention; it is CUDA's limit on that side of a grid


class Offsets(NamedTuple):
    """Where each sequence of a variable-length attention begins, and then where the last one ends.

    If a causal sequence has fewer queries than keys, its queries are those of the last keys.
    """

    queries: Tensor  # int32, as is the next
    keys: Tensor
    most_queries: int  # of one sequence, or any greater number
    most_keys: int
    window: int | None = None


def variable_length_attention(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Offsets, causal: bool
) -> tuple[Tensor, ...]:
    """FlashAttention on [tokens, heads, width]. It returns the output, and what else its gradients need.

    `varlen_attn` calls this too, but only in newer versions.
    """
    attend, window = torch.ops.aten._flash_attention_forward.default, _window_sizes(offsets)
    return tuple(attend(queries, keys, values, *offsets[:4], 0.0, causal, False, **window)[:4])


def variable_length_gradients(
    grad: Tensor, operands: Sequence[Tensor], results: Sequence[Tensor], offsets: Offsets, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of that function's three `operands`, from its `results`, without autograd."""
    differentiate, window = torch.ops.aten._flash_attention_backward.default, _window_sizes(offsets)
    return differentiate(grad, *operands, *results[:2], *offsets[:4], 0.0, causal, *results[2:], **window)


def _window_sizes(offsets: Offsets) -> dict[str, int]:
    return {"window_size_left": offsets.window - 1, "window_size_right": 0} if offsets.window else {}


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """[rows, k] by [groups, k, n] gives [rows, n], and [m, rows] by [rows, n] gives [groups, m, n].

    It refuses operands without rows. `F.grouped_mm` calls this too, but only from 2.10.
    """
    return torch._grouped_mm(a, b, ends)


def why_no_grouped_mm(device: torch.device, dtype: torch.dtype, shape: Sequence[int]) -> str:
    """Why `grouped_mm` is not one kernel for weights of [groups, out, in]; empty if it is.

    Elsewhere it fails, or loops on the host. Before the release of 2.8, most sizes of groups crash it.
    """
    if device.type != "cuda" or torch.version.hip:
        return "PyTorch's grouped GEMM needs an NVIDIA GPU"
    if dtype != torch.bfloat16:
        return "PyTorch's grouped GEMM needs bf16"
    major, minor = torch.cuda.get_device_capability(device)
    if (release := {9: "2.8.0", 10: "2.9.0"}.get(major)) is None:
        return f"PyTorch's grouped GEMM needs sm_90 or sm_100, and this GPU is sm_{major}{minor}"
    if torch.__version__ < release:
        return f"the grouped GEMM needs PyTorch {release} or newer on sm_{major}{minor}"
    if odd := [side for side in shape[1:] if side % 8]:
        return (
            "PyTorch's grouped GEMM needs model.hidden and model.experts.ffn_hidden / parallel.tensor to be "
            f"multiples of 8, and a rank's is {odd[-1]}"
        )
    return "PyTorch's grouped GEMM takes at most 1,023 experts on a rank" if shape[0] > 1023 else ""


def scaled_mm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, bias: Tensor | None) -> Tensor:
    """FP8 [m, k] by the transpose of [n, k], with scales of [m, 1] and [n, 1], gives bf16 [m, n].

    With row scales, 2.8 gives no other dtype. `F.scaled_mm` calls the same kernels, but only from 2.10.
    """
    return torch._scaled_mm(a, b.t(), a_scales, b_scales.t(), bias, out_dtype=torch.bfloat16)


def why_no_scaled_mm(device: torch.device) -> str:
    """Why `scaled_mm` cannot run on this GPU; empty if it can."""
    if torch.version.hip:
        return "FP8 needs an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        name = torch.cuda.get_device_name(device)
        return f"FP8 needs sm_89 or newer, such as an H100, and the {name} is sm_{major}{minor}"
    return ""


def raw_stream(index: int) -> int:
    """The handle of a GPU's current stream, without building a `Stream` for each launch."""
    return torch._C._cuda_getCurrentRawStream(index)


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def cpu_has_bf16(x86: bool) -> bool:
    in_library = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return in_library and (not x86 or torch.cpu._is_avx512_bf16_supported())
