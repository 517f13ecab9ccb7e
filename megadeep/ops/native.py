"""Finds the compiled kernels for a device, or the reason why there are none."""

import functools
import importlib
from types import ModuleType
from typing import Any, Literal

import torch  # before the extension, so that the two share one OpenMP runtime

from megadeep.ops.compat import constant_to_compiler

INTERFACE_VERSION = 12  # the twin of kInterfaceVersion in csrc/problem.h
_MODULE = "_megadeep_native"
IS_BFLOAT16 = {torch.float32: False, torch.bfloat16: True}  # the dtypes of all kernels but the fused op's

KernelKind = Literal["native", "torch"]


class KernelsUnavailable(RuntimeError):
    """The message says why."""


@functools.cache
def extension() -> ModuleType:
    try:
        module = importlib.import_module(_MODULE)
    except ImportError as error:
        raise KernelsUnavailable(f"the native extension cannot be loaded: {error}") from error
    found = getattr(module, "INTERFACE_VERSION", None)
    if found != INTERFACE_VERSION:
        raise KernelsUnavailable(
            f"{module.__file__} is stale: it has interface version {found}, and this megadeep needs "
            f"{INTERFACE_VERSION}; install megadeep again"
        )
    return module


@functools.cache
def kernels_for(device: torch.device) -> Any:
    """The extension's CpuKernels or CudaKernels. A CUDA device must have its index."""
    module = extension()
    if device.type == "cpu":
        return module.CpuKernels(module.instruction_sets()[0])
    if device.type != "cuda":
        raise KernelsUnavailable(f"there are no native kernels for {device.type} devices")
    if module.CUDA_MISSING:
        raise KernelsUnavailable(f"the CUDA kernels were not built: {module.CUDA_MISSING}")
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise KernelsUnavailable("PyTorch sees no CUDA device")
    try:
        with torch.cuda.device(device):
            return module.CudaKernels(device.index)
    except RuntimeError as error:
        raise KernelsUnavailable(
            f"the CUDA kernels, built for {module.CUDA_ARCHITECTURES}, do not load on {device}: {error}"
        ) from error


@functools.cache
def _obstacle(device: torch.device) -> str:
    try:
        kernels_for(device)
    except KernelsUnavailable as error:
        return str(error)
    return ""


@constant_to_compiler
def why_unavailable(device: torch.device) -> str:
    """Why the native kernels cannot run on a tensor's device; empty if they can."""
    return _obstacle(device)


def with_index(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def backend(device: torch.device | str) -> KernelKind:
    """Returns what `kernels="auto"` runs on this device: "native" (C++/CUDA) or "torch" (plain PyTorch)."""
    return "torch" if why_unavailable(with_index(device)) else "native"


def build_info() -> dict[str, Any]:
    """Describes the compiled extension as JSON values: its file, CPU instructions and CUDA architectures.

    The entry `missing` maps each part that was not built to the reason.
    """
    try:
        module = extension()
    except KernelsUnavailable as error:
        return {
            "extension": None,
            "vector_instructions": None,
            "openmp": False,
            "cuda_architectures": [],
            "missing": {"extension": str(error)},
        }
    reasons = {
        "openmp": module.OPENMP_MISSING,
        "avx512_bf16": module.AVX512_BF16_MISSING,
        "cuda": module.CUDA_MISSING,
    }
    return {
        "extension": module.__file__,
        "vector_instructions": module.instruction_sets()[0],
        "openmp": module.OPENMP,
        "cuda_architectures": module.CUDA_ARCHITECTURES.split(),
        "missing": {part: reason for part, reason in reasons.items() if reason},
    }
