"""NVIDIA GPUs: our kernels for what memory bounds, and PyTorch's for GEMMs and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megadeep.ops import compat
from megadeep.ops.attention import Heads, Pattern, attend
from megadeep.ops.backends.base import NativeBackend
from megadeep.ops.elementwise.rotary import unpacked
from megadeep.ops.fused_norm.launch import Problem, Tensors
from megadeep.ops.rotary import Rotation


class CudaBackend(NativeBackend):
    attention_adds_bias_gradient = True

    def self_attention(
        self, qkv: Tensor, heads: Heads, pattern: Pattern, rotation: Rotation | None, bias: Tensor | None
    ) -> Tensor:
        if is_compiling():
            return super().self_attention(qkv, heads, pattern, rotation, bias)
        queries, keys, values = unpacked(qkv, heads, pattern.batch, rotation, (bias,), self)
        if not pattern.tiles:
            return attend(queries, keys, values, heads, pattern)
        q, k, v = (x.transpose(1, 2).reshape(len(qkv), -1) for x in (queries, keys, values))
        return self.attention(q, torch.cat([k, v], dim=1), heads, pattern)

    def launch(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None:
        self._on_stream(getattr(self.kernels, kernel), numbers, tensors)

    def launch_norm(self, problem: Problem, tensors: Tensors) -> None:
        self._on_stream(self.kernels.forward, problem, tensors)

    def launch_norm_backward(self, problem: Problem, tensors: Tensors) -> None:
        floats = self.kernels.workspace_floats(problem.rows, problem.width)
        workspace = torch.empty(floats, dtype=torch.float32, device=self.device)
        self._on_stream(self.kernels.backward, problem, tensors, workspace.data_ptr())

    def launch_streams(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None:
        floats = self.kernels.streams_workspace_floats(*numbers[:3])
        workspace = torch.empty(floats, dtype=torch.float32, device=self.device)
        self._on_stream(getattr(self.kernels, kernel), numbers, tensors, workspace.data_ptr())

    def _on_stream(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """The extension selects our device, so a thread that is on another must get its own back."""
        index = self.device.index
        if torch.cuda.current_device() == index:
            kernel(*arguments, compat.raw_stream(index))
        else:
            with torch.cuda.device(index):
                kernel(*arguments, compat.raw_stream(index))
