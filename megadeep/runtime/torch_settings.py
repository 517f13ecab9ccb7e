"""Sets PyTorch's global switches for kernels and rounding during a job, and restores them afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megadeep.ops.compat import compiled_apart

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
# A named kernel is the only one, so nothing can fall back to another.
_ATTENTION_KERNELS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "no-cudnn": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}


@contextmanager
def torch_settings(deterministic: bool, attention: str = "auto") -> Iterator[None]:
    """Applies the job's choice of attention kernel and of determinism during the block.

    It also turns off TF32, which NVIDIA's containers turn on, and makes bf16 GEMMs sum in fp32.
    """
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        # From torch 2.9 TF32 has a second switch. The first cannot be read once they disagree.
        if hasattr(matmul, "fp32_precision"):
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):  # For convolutions in a user's layers.
            _set(undo, torch.backends.cudnn, "allow_tf32", False)
        _set(undo, matmul, "allow_bf16_reduced_precision_reduction", False)
        if deterministic:
            _use_deterministic_kernels(undo)
        if attention != "auto":
            undo.enter_context(sdpa_kernel(_ATTENTION_KERNELS[attention]))
            undo.enter_context(compiled_apart(f"attention={attention}"))
        yield


def _use_deterministic_kernels(undo: ExitStack) -> None:
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    _set(undo, torch.backends.cudnn, "benchmark", False)
    # Nothing reads memory before writing it, so filling it would only cost a launch for each tensor.
    _set(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)
    if _CUBLAS_WORKSPACE not in os.environ:  # Older versions of torch refuse a GEMM without it.
        os.environ[_CUBLAS_WORKSPACE] = ":4096:8"
        undo.callback(os.environ.pop, _CUBLAS_WORKSPACE)


def _set(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
