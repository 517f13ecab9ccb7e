"""Which of the CPU's kernels serves what."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from megadeep.ops.attention import Heads, Pattern, attention
from megadeep.ops.backends.base import NativeBackend
from megadeep.ops.backends.cpu import gemm, memory
from megadeep.ops.backends.cpu.attention import own_attention, own_gradients
from megadeep.ops.experts.grouped import GroupedGemms
from megadeep.ops.fused_norm.launch import Problem, Tensors
from megadeep.ops.gemm import Gemms

_MIN_RECYCLED_ELEMENTS = 1 << 20
_recycled_empty = partial(memory.empty, recycled=True)


class CpuBackend(NativeBackend):
    empty = staticmethod(memory.empty)
    pytorch_gemms = Gemms(memory.empty)
    takes_spans = True

    def gemms(self, weight: Tensor) -> Gemms:
        return gemm.fastest(weight, self.kernels) or self.pytorch_gemms

    def grouped_gemms(self, weight: Tensor) -> GroupedGemms:
        if isinstance(self.gemms(weight[0]), gemm.OwnGemms):
            return gemm.OwnGroupedGemms(self.kernels)
        return super().grouped_gemms(weight)

    def describe_gemms(self, dtype: torch.dtype) -> str:
        return f"own kernel for {gemm.describe_limits(dtype)}; else PyTorch: {super().describe_gemms(dtype)}"

    def attention(self, q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern) -> Tensor:
        if is_compiling() or pattern.tiles:
            return attention(q, kv, heads, pattern)
        return own_attention(q, kv, heads, pattern, self.kernels)

    def attention_backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, kept: Sequence[Tensor], heads: Heads, pattern: Pattern
    ) -> tuple[Tensor, ...]:
        return own_gradients(grad, q, kv, heads, pattern, self.kernels)

    def reduce_scatter(
        self, partial: Tensor, group: dist.ProcessGroup | None, rank: int, size: int
    ) -> Tensor:
        """gloo would all-reduce too, but in a copy that leaves a hole in the heap."""
        dist.all_reduce(partial, group=group)
        held = partial.chunk(size)[rank]
        return memory.empty(held).copy_(held)

    def allocator(self, elements: int) -> Callable[..., Tensor]:
        return _recycled_empty if elements >= _MIN_RECYCLED_ELEMENTS else memory.empty

    def norm_allocator(self, problem: Problem) -> Callable[..., Tensor]:
        if problem.rows * problem.width >= _MIN_RECYCLED_ELEMENTS:
            return _recycled_empty
        return memory.empty if problem.accumulate else torch.empty_like

    def launch(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None:
        getattr(self.kernels, kernel)(numbers, tensors, torch.get_num_threads())

    def launch_norm(self, problem: Problem, tensors: Tensors) -> None:
        self.kernels.forward(problem, tensors, torch.get_num_threads())

    def launch_norm_backward(self, problem: Problem, tensors: Tensors) -> None:
        self.kernels.backward(problem, tensors, torch.get_num_threads())
