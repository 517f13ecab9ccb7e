"""The fused residual-norm op, beside the plain formulas that define it."""

from megadeep.ops.apex import apex_status
from megadeep.ops.dropout import Dropout, apply_dropout
from megadeep.ops.fused_norm.api import (
    add_branch,
    residual_norm,
    residual_norm_with_copy,
    skip_norm,
    skip_norm_with_copy,
)
from megadeep.ops.native import backend, build_info
from megadeep.ops.norm import plain_norm
from megadeep.ops.self_check.kernels import KernelStatus, check_kernels

__all__ = [
    "Dropout",
    "KernelStatus",
    "add_branch",
    "apex_status",
    "apply_dropout",
    "backend",
    "build_info",
    "check_kernels",
    "plain_norm",
    "residual_norm",
    "residual_norm_with_copy",
    "skip_norm",
    "skip_norm_with_copy",
]
