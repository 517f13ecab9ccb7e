"""The one place where a job's device, precision and kernels are chosen, and checked before any work."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from megadeep import ops
from megadeep.config.fp8 import fp8_obstacle
from megadeep.config.model import ModelConfig
from megadeep.config.whole import Config
from megadeep.errors import RunError, UserError
from megadeep.ops import compat
from megadeep.ops.backends import Backend, backend_for, native_backend
from megadeep.ops.self_check.attention import FUSED_ATTENTION
from megadeep.ops.self_check.experts import first_grouped_mismatch
from megadeep.ops.self_check.fp8 import first_cast_mismatch, first_gemm_mismatch
from megadeep.runtime.attention import Splits, checked_attention, context_splits, describe_transports
from megadeep.runtime.device import choose_device
from megadeep.runtime.launch import Launch
from megadeep.runtime.torch_settings import torch_settings
from megadeep.world import World

Warn = Callable[[str], None]


class ComputeRequest(NamedTuple):
    """What the user has asked for."""

    device: str
    precision: str
    kernels: str = "auto"
    deterministic: bool = False
    attention: str = "auto"  # as run.attention, or "no-cudnn"
    device_setting: str = "run.device"  # its name in messages

    @classmethod
    def of(cls, config: Config) -> "ComputeRequest":
        run, train = config.run, config.train
        return cls(run.device, train.precision, run.kernels, train.deterministic, run.attention)


class Compute(NamedTuple):
    """What every rank of a job computes on."""

    device: torch.device
    dtype: torch.dtype
    kernels: ops.KernelStatus
    deterministic: bool = False
    attention: str = "not checked"  # which kernel runs it
    requested_attention: str = "auto"
    grouped_gemm_fault: str = ""  # what its self-check found
    fp8: bool = False  # for the layers' GEMMs; `dtype` is then bf16

    @property
    def precision(self) -> str:
        return "fp8" if self.fp8 else "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def backend(self) -> Backend:
        backend = backend_for(self.device, self.kernels.backend)
        backend = backend.with_fp8() if self.fp8 else backend
        return backend.without_grouped_mm() if self.grouped_gemm_fault else backend

    def applied(self) -> AbstractContextManager[None]:
        """PyTorch's process-wide settings for the job. Build and run the model inside it."""
        return torch_settings(self.deterministic and self.device.type == "cuda", self.requested_attention)

    def why_experts_loop(self, config: Config) -> str:
        """Why some rank multiplies one expert at a time; empty if all use the grouped GEMM."""
        if (experts := config.model.experts) is None:
            return ""
        hidden, width, parallel = config.model.hidden, config.model.expert_width, config.parallel
        held, narrowest = experts.count // parallel.expert, width // parallel.tensor
        for own in narrowest, -(-width // parallel.tensor):
            if reason := compat.why_no_grouped_mm(self.device, self.dtype, (held, hidden, own)):
                return reason
        return self.grouped_gemm_fault

    def describe(self, config: Config) -> list[str]:
        """Lines for a run's log."""
        kernels, gemms, attention = self.kernels, self.backend.describe_gemms(self.dtype), self.attention
        if config.train.compile:
            gemms = f"the compiler's, as train.compile is on; in evaluated and monitored steps, {gemms}"
        lines = [
            f"kernels: {kernels.backend} ({kernels.reason}); self-check {kernels.self_check}",
            f"GEMMs: {gemms}",
            f"attention: {attention}",
        ]
        if self.fp8:
            lines.append(f"FP8: {self._describe_fp8(config.model)}")
        if config.model.experts:
            lines.append(f"experts: {self._describe_experts(config)}")
        if self.device.type == "cuda":
            order = (
                "deterministic kernels only" if self.deterministic else "kernels need not be deterministic"
            )
            lines.append(f"numerics: TF32 off; reduced-precision reduction off; {order}")
        return lines

    def _describe_fp8(self, model: ModelConfig) -> str:
        how = "by torch._scaled_mm" if self.device.type == "cuda" else "emulated, which is slower than bf16"
        kept = ["the experts"] * bool(model.experts) + ["your own layers"] * bool(model.own_branches)
        rest = f"; {' and '.join(kept)} stay in bf16" if kept else ""
        return f"the layers' forward and input-gradient GEMMs, {how}{rest}; self-check passed"

    def _describe_experts(self, config: Config) -> str:
        if self.device.type != "cuda":
            return "one GEMM for each expert, as this run is on a CPU"
        if reason := self.why_experts_loop(config):
            return f"one GEMM for each expert, and the host waits for the GPU in each layer: {reason}"
        return "one grouped GEMM for all of a rank's experts; self-check passed"

    def facts(self, config: Config) -> dict[str, Any]:
        """Fields of a run's start event."""
        return {
            "device": self.device.type,
            "precision": self.precision,
            "kernels": self.kernels.backend,
            "kernels_reason": self.kernels.reason,
            "attention": self.attention,
            "tf32": False,
            "reduced_precision_reduction": False,
            "deterministic": self.deterministic or self.device.type == "cpu",
        }


def choose_compute(config: Config, launch: Launch, world: World, warn: Warn) -> Compute:
    """Settles on what all ranks can train with. It is collective."""
    request, splits = ComputeRequest.of(config), context_splits(config)
    return compute_for(request, config.model, config.data.seq_len, launch, world, warn, splits)


def compute_for(
    request: ComputeRequest,
    model: ModelConfig,
    seq_len: int,
    launch: Launch,
    world: World,
    warn: Warn,
    splits: Splits = (),
) -> Compute:
    """Settles on what all ranks can run a model with. It is collective."""
    device = world.together(lambda: choose_device(request.device, launch, request.device_setting))
    dtype = world.together(lambda: _choose_dtype(request.precision, device, world))
    requested, fp8 = request.attention, request.precision == "fp8"
    if fp8 and (obstacle := fp8_obstacle(model)):
        raise UserError(f"FP8 does not suit this model: {obstacle}")
    world.together(lambda: _refuse_idle_attention(requested, model, device))
    with torch_settings(request.deterministic and device.type == "cuda", requested):
        kernels = world.together(lambda: _choose_kernels(request, model, device, dtype, world, warn))
        backend = backend_for(device, kernels.backend)
        if fp8:
            world.together(lambda: _check_fp8_gemm(backend))
        fault = (
            world.together(lambda: _grouped_gemm_fault(model, backend, dtype, world)) if model.experts else ""
        )
        if fault:
            warn(f"all ranks multiply one expert at a time, which is slower: {fault}")
        if model.attention_class and not model.encoder_layers:
            attention = model.attention_class
        elif device.type == "cuda":
            attention = world.together(
                lambda: checked_attention(requested, model, seq_len, splits, backend, dtype, warn)
            )
        else:
            attention = "own kernel" if kernels.backend == "native" else "PyTorch's CPU kernel"
    attention += describe_transports(splits)
    return Compute(device, dtype, kernels, request.deterministic, attention, requested, fault, fp8)


def _refuse_idle_attention(requested: str, model: ModelConfig, device: torch.device) -> None:
    if requested in FUSED_ATTENTION and (device.type != "cuda" or model.attention_class):
        raise UserError(f"run.attention={requested} needs a GPU and the built-in attention; set it to auto")


def _choose_dtype(precision: str, device: torch.device, world: World) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    everywhere = not world.max([not has_bf16])[0]
    if precision == "fp8":
        if device.type == "cuda" and (reason := compat.why_no_scaled_mm(device)):
            raise UserError(f"the precision is fp8, but {reason}; choose bf16")
        return torch.bfloat16
    if precision == "bf16" and device.type == "cuda" and not everywhere:
        raise UserError("train.precision=bf16, but a GPU of this job has no bf16")
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and everywhere) else torch.float32


def _choose_kernels(
    request: ComputeRequest,
    model: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    world: World,
    warn: Warn,
) -> ops.KernelStatus:
    """Native on all ranks, or on none."""
    requested, experts = request.kernels, model.experts.count if model.experts else 0
    own = ops.check_kernels(device, model.hidden, dtype, requested, model.norm, model.streams, experts)
    if request.precision == "fp8" and own.backend == "native":
        own = _with_checked_casts(own, model, device)
    statuses = world.all_gather(own)
    lacking = [(rank, status) for rank, status in enumerate(statuses) if status.backend != "native"]
    if not lacking or requested == "torch":
        return statuses[0]
    rank, status = lacking[0]
    reason = status.reason if len(lacking) == world.size else f"on rank {rank}, {status.reason}"
    if requested == "native":
        raise (UserError if status.self_check == "not run" else RunError)(f"run.kernels=native, but {reason}")
    warn(f"all ranks run on plain PyTorch, which is slower: {reason}")
    return status._replace(reason=reason)


def _with_checked_casts(
    status: ops.KernelStatus, model: ModelConfig, device: torch.device
) -> ops.KernelStatus:
    try:
        mismatch = first_cast_mismatch(native_backend(device), model.hidden, model.ffn_width)
    except RuntimeError as error:
        mismatch = str(error)
    reason = f"the native kernels failed their self-check: {mismatch}"
    return ops.KernelStatus("torch", reason, f"failed: {mismatch}") if mismatch else status


def _check_fp8_gemm(backend: Backend) -> None:
    """No other GEMM gives the same maths, so there is nothing to fall back on."""
    try:
        mismatch = first_gemm_mismatch(backend)
    except RuntimeError as error:
        mismatch = str(error)
    if mismatch:
        raise RunError(f"the FP8 GEMM failed its self-check, so train in bf16 on this host: {mismatch}")


def _grouped_gemm_fault(model: ModelConfig, backend: Backend, dtype: torch.dtype, world: World) -> str:
    """Why no rank may use PyTorch's grouped GEMM, if it is wrong on one. It is collective."""
    mismatch = ""
    if not compat.why_no_grouped_mm(backend.device, dtype, (1, model.hidden)):
        try:
            mismatch = first_grouped_mismatch(backend, dtype)
        except RuntimeError as error:
            mismatch = str(error)
    own = mismatch and f"PyTorch's grouped GEMM failed its self-check on rank {world.rank}: {mismatch}"
    return next(filter(None, world.all_gather(own)), "")
