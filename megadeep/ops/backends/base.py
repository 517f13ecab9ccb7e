"""The backend of plain PyTorch, and what the backends with native kernels share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from megadeep.ops import compat, gemm, native
from megadeep.ops.activations import ACTIVATIONS, Activation
from megadeep.ops.attention import Heads, Pattern, attention, by_head
from megadeep.ops.cross_entropy import CrossEntropy
from megadeep.ops.dropout import Dropout
from megadeep.ops.elementwise.activation import native_activation
from megadeep.ops.elementwise.affine import affine
from megadeep.ops.elementwise.cross_entropy import NativeCrossEntropy
from megadeep.ops.elementwise.rotary import rotated
from megadeep.ops.experts.grouped import GroupedGemms, OneKernelGemms
from megadeep.ops.experts.kernels import NativeRouting
from megadeep.ops.experts.routing import Routing
from megadeep.ops.fp8.casts import Casts, NativeCasts
from megadeep.ops.fp8.gemms import Fp8Gemms, JoinedFp8Gemms
from megadeep.ops.fused_norm import formulas
from megadeep.ops.fused_norm.autograd import apply_fused_norm
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.ops.fused_norm.launch import Problem, Tensors
from megadeep.ops.recomputing import set_origin
from megadeep.ops.rotary import Rotation, rotate
from megadeep.ops.streams import kernels as stream_kernels
from megadeep.ops.streams.formulas import Mixed, Mixing, StreamSettings, Trail, Write, mix_streams


class Backend:
    """What layers compute with. This one uses only PyTorch's operators, and runs on any device."""

    empty = staticmethod(gemm.empty)
    pytorch_gemms = gemm.Gemms()
    cross_entropy = CrossEntropy()
    routing = Routing()
    casts = Casts()
    fp8 = False  # for the GEMMs of attention and of dense feed-forwards
    casts_norm_output = casts_norm_gradient = False  # to FP8, in the fused op's kernels
    attention_adds_bias_gradient = False  # where accumulation is fused
    takes_spans = False  # in a `Pattern`, outside compiled code
    _trusts_grouped_mm = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def fuses_accumulation(self) -> bool:
        """Whether backward passes add to the parameters' `main_grad` themselves. A compiler gets formulas."""
        return not is_compiling()

    def gemms(self, weight: Tensor) -> gemm.Gemms:
        """The fastest for a linear layer with this weight."""
        return self.pytorch_gemms

    def layer_gemms(self, weight: Tensor) -> gemm.Gemms:
        """The same for a projection of attention or of a dense feed-forward, which may be in FP8."""
        return Fp8Gemms(self.gemms(weight), self.casts) if self.fp8 else self.gemms(weight)

    def joined_gemms(self) -> gemm.Gemms:
        """For such a projection whose weight is concatenated for each GEMM."""
        return JoinedFp8Gemms(self.pytorch_gemms, self.casts) if self.fp8 else self.pytorch_gemms

    def layer_activation(self, name: str) -> Activation:
        """For use between two `layer_gemms`."""
        return self.casts.activation(name) if self.fp8 else self.activation(name)

    def with_fp8(self) -> Self:
        other = copy.copy(self)
        other.fp8 = True
        return other

    def casting_in_norm(self, output: bool, gradient: bool) -> Self:
        """A backend like this one, for a fused op whose output or branch's gradient an FP8 GEMM reads."""
        other = copy.copy(self)
        other.casts_norm_output, other.casts_norm_gradient = output, gradient
        return other

    def grouped_gemms(self, weight: Tensor) -> GroupedGemms:
        """The fastest for the experts whose weights these are, [experts, out, in]."""
        if not self._trusts_grouped_mm or compat.why_no_grouped_mm(self.device, weight.dtype, weight.shape):
            return GroupedGemms(self.pytorch_gemms)
        return OneKernelGemms(self.routing)

    def without_grouped_mm(self) -> Self:
        """A backend like this one, which multiplies one expert at a time."""
        other = copy.copy(self)
        other._trusts_grouped_mm = False
        return other

    def describe_gemms(self, dtype: torch.dtype) -> str:
        return gemm.describe_gemms(self.device, dtype)

    def activation(self, name: str) -> Activation:
        return ACTIVATIONS[name]

    def attention(self, q: Tensor, kv: Tensor | None, heads: Heads, pattern: Pattern) -> Tensor:
        return attention(q, kv, heads, pattern)

    def attention_forward(
        self, q: Tensor, kv: Tensor, heads: Heads, pattern: Pattern
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Attention outside autograd. It also returns what else `attention_backward` will need."""
        if pattern.offsets is None:
            return self.attention(q, kv, heads, pattern), ()
        results = compat.variable_length_attention(*by_head(q, kv, heads), pattern.offsets, pattern.causal)
        return results[0].flatten(1), results

    def attention_backward(
        self, grad: Tensor, q: Tensor, kv: Tensor, kept: Sequence[Tensor], heads: Heads, pattern: Pattern
    ) -> tuple[Tensor, ...]:
        """The gradients of the queries, the keys and the values. With a mask, it repeats the forward pass."""
        if pattern.offsets is not None:
            grad, operands = grad.view_as(kept[0]), by_head(q, kv, heads)
            found = compat.variable_length_gradients(grad, operands, kept, pattern.offsets, pattern.causal)
            return tuple(each.flatten(1) for each in found)
        with torch.enable_grad():
            q, kv = q.detach().requires_grad_(), kv.detach().requires_grad_()
            of_q, of_kv = torch.autograd.grad(self.attention(q, kv, heads, pattern), (q, kv), grad)
        return of_q, *of_kv.chunk(2, dim=1)

    def rotate(self, qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
        """Rotary positions. It may overwrite `qkv`."""
        return rotate(qkv, heads, rotation)

    def self_attention(
        self, qkv: Tensor, heads: Heads, pattern: Pattern, rotation: Rotation | None, bias: Tensor | None
    ) -> Tensor:
        """Computes self-attention from the packed `qkv`, which it may overwrite.

        `bias` is the projection's. Only a backend with `attention_adds_bias_gradient` uses it.
        """
        qkv = qkv if rotation is None else self.rotate(qkv, heads, rotation)
        return self.attention(qkv, None, heads, pattern)

    def add_norm(
        self,
        x: Tensor,
        branch: Tensor,
        parameters: NormParameters,
        settings: NormSettings,
        dropout: Dropout | None,
        with_copy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The fused op, on operands that need no checks. The copy may be None if the dtypes are equal."""
        return formulas.add_norm(x, branch, parameters, settings, dropout, with_copy)

    def add_norm_sharing(
        self,
        x: Tensor,
        branch: Tensor,
        parameters: NormParameters,
        settings: NormSettings,
        dropout: Dropout | None,
    ) -> tuple[Tensor, Tensor | None]:
        """`add_norm` with its copy. With our kernels, a GEMM that reads the copy saves nothing more."""
        return self.add_norm(x, branch, parameters, settings, dropout, True)

    def mix_streams(
        self,
        x: Tensor,
        write: Write | None,
        read: Mixing | None,
        settings: StreamSettings,
        trail: Trail | None,
    ) -> Mixed:
        """Writes to several streams and reads them. `trail` is from the same layer's previous call."""
        return mix_streams(x, write, read, settings)

    def reduce_scatter(
        self, partial: Tensor, group: dist.ProcessGroup | None, rank: int, size: int
    ) -> Tensor:
        """This rank's rows of the sum over the group. It may overwrite `partial`."""
        held = self.empty(partial, (partial.shape[0] // size, *partial.shape[1:]))
        compat.reduce_scatter(held, partial, group=group)
        return held


class NativeBackend(Backend, ABC):
    """Runs the extension's kernels for one device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.kernels = device, native.kernels_for(device)
        self.cross_entropy, self.routing = NativeCrossEntropy(self), NativeRouting(self)
        self.casts = NativeCasts(self)

    def activation(self, name: str) -> Activation:
        return native_activation(self, name)

    def rotate(self, qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
        return rotate(qkv, heads, rotation) if is_compiling() else rotated(qkv, heads, rotation, self)

    def add_norm(
        self,
        x: Tensor,
        branch: Tensor,
        parameters: NormParameters,
        settings: NormSettings,
        dropout: Dropout | None,
        with_copy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        rate, row_keys, site = dropout or (0.0, None, 0)
        if is_compiling():
            rounds = with_copy and branch.dtype != x.dtype
            operator = torch.ops.megadeep.fused_norm
            out, copy, _, _ = operator(x, branch, *parameters, row_keys, *settings, rate, site, rounds)
            return out, copy if rounds else None
        problem = Problem.of(x, branch.dtype, settings, rate, site, True)
        return apply_fused_norm(x, branch, parameters, row_keys, problem, self, with_copy, None)

    def add_norm_sharing(
        self,
        x: Tensor,
        branch: Tensor,
        parameters: NormParameters,
        settings: NormSettings,
        dropout: Dropout | None,
    ) -> tuple[Tensor, Tensor | None]:
        if settings.skip_rule:  # The next sublayer's norm saves the stream, of which the copy is a cast.
            out, copy = self.add_norm(x, branch, parameters, settings, dropout, True)
            if copy is not None and copy.dtype != out.dtype:
                set_origin(copy, partial(Tensor.to, dtype=copy.dtype), out)
            return out, copy
        (weight, bias, _), (rate, row_keys, site) = parameters, dropout or (0.0, None, 0)
        problem = Problem.of(x, branch.dtype, settings, rate, site, True, saves_output=bias is None)
        recompute_copy = None if bias is None else partial(affine, self, weight, bias)
        return apply_fused_norm(x, branch, parameters, row_keys, problem, self, True, recompute_copy)

    def mix_streams(
        self,
        x: Tensor,
        write: Write | None,
        read: Mixing | None,
        settings: StreamSettings,
        trail: Trail | None,
    ) -> Mixed:
        if is_compiling():
            return mix_streams(x, write, read, settings)
        return stream_kernels.mix_streams(self, x, write, read, settings, trail)

    def allocator(self, elements: int) -> Callable[..., Tensor]:
        """Returns what allocates outputs of about this size. It is called as `empty` is."""
        return self.empty

    def launch_streams(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None:
        self.launch(kernel, numbers, tensors)

    def norm_allocator(self, problem: Problem) -> Callable[..., Tensor]:
        return torch.empty_like

    @abstractmethod
    def launch(self, kernel: str, numbers: tuple[float, ...], tensors: Tensors) -> None: ...

    @abstractmethod
    def launch_norm(self, problem: Problem, tensors: Tensors) -> None: ...

    @abstractmethod
    def launch_norm_backward(self, problem: Problem, tensors: Tensors) -> None: ...
