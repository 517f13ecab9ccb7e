"""A DeepNorm decoder as a practised PyTorch user would write it."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.shape import ACTIVE, VOCABULARY, Shape

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


def fused_in_fp32(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return fused(q.float(), k.float(), v.float()).to(q.dtype)


def batched(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    hidden = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    if (copies := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
    return (q * q.shape[3] ** -0.5 @ k.mT + hidden).softmax(dim=-1) @ v


def fastest_attention(shape: Shape, dtype: torch.dtype, device: torch.device) -> Attend:
    if device.type == "cuda":
        return fused
    size = shape.batch, shape.heads, shape.length, shape.hidden // shape.heads
    q = torch.randn(size, dtype=dtype, requires_grad=True)
    k = q.detach()[:, : shape.key_heads].clone().requires_grad_()

    def seconds(attend: Attend) -> float:
        return min(timeit.repeat(lambda: attend(q, k, k).sum().backward(), number=1, repeat=8))

    return min((fused, fused_in_fp32, batched), key=seconds)


class Block(nn.Module):
    def __init__(self, shape: Shape, attend: Attend) -> None:
        super().__init__()
        hidden, self.heads, self.attend = shape.hidden, shape.heads, attend
        self.alpha = (2 * shape.layers) ** 0.25
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.attn_norm, self.ffn_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        for weight in (self.qkv.weight[2 * hidden :], self.out.weight, self.up.weight, self.down.weight):
            nn.init.xavier_normal_(weight, (8 * shape.layers) ** -0.25)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        branch = self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        x = self.attn_norm(torch.add(branch, x, alpha=self.alpha))
        return self.ffn_norm(torch.add(self.down(F.gelu(self.up(x))), x, alpha=self.alpha))


class SwiGLU(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.up, self.down = (
            nn.Linear(shape.hidden, 2 * shape.ffn_hidden),
            nn.Linear(shape.ffn_hidden, shape.hidden),
        )
        for weight in (self.up.weight, self.down.weight):
            nn.init.xavier_normal_(weight, (8 * shape.layers) ** -0.25)

    def forward(self, x: Tensor) -> Tensor:
        up, gate = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Mixture(nn.Module):
    """SwiGLU experts on rows that are sorted by expert, with grouped GEMMs. It does not balance them."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        count, hidden, width = shape.experts, shape.hidden, shape.expert_width
        std = (8 * shape.layers) ** -0.25 * (2 / (hidden + ACTIVE * width)) ** 0.5
        self.router = nn.Linear(hidden, count, bias=False)
        self.up = nn.Parameter(std * torch.randn(count, hidden, 2 * width))
        self.down = nn.Parameter(std * torch.randn(count, width, hidden))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        chosen, experts = (logits := self.router(tokens)).topk(ACTIVE)
        in_order, order = experts.flatten().sort()
        ends = torch.searchsorted(
            in_order, torch.arange(len(self.up), device=x.device), right=True, out_int32=True
        )
        # The compiler takes a grouped GEMM only in bf16, so in fp32 it compiles what lies between them.
        multiply = torch._grouped_mm if logits.dtype == torch.bfloat16 else _uncompiled_grouped_mm
        rows = tokens.to(logits.dtype).index_select(0, order // ACTIVE)
        up, gate = multiply(rows, self.up.to(rows.dtype), ends).chunk(2, dim=-1)
        hidden = F.silu(gate) * up * chosen.softmax(dim=1).flatten()[order, None].to(up.dtype)
        outputs = multiply(hidden, self.down.to(rows.dtype), ends)
        return torch.zeros_like(tokens).index_add(0, order // ACTIVE, outputs.float()).view_as(x)


@torch.library.custom_op("megadeep_benchmarks::grouped_mm", mutates_args=())
def _uncompiled_grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def _grouped_mm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, ends = ctx.saved_tensors
    return _uncompiled_grouped_mm(grad, b.mT, ends), _uncompiled_grouped_mm(a.mT, grad, ends), None


_uncompiled_grouped_mm.register_fake(
    lambda a, b, ends: a.new_empty(*ends.shape * (b.dim() == 2), len(a), b.shape[-1])
)
_uncompiled_grouped_mm.register_autograd(
    _grouped_mm_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class ModernBlock(nn.Module):
    """deep-7b's: rotary positions, grouped queries, SwiGLU and RMSNorm."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, attend: Attend) -> None:
        super().__init__()
        hidden, width, self.attend = shape.hidden, shape.hidden // shape.heads, attend
        self.alpha, self.heads = (2 * shape.layers) ** 0.25, [shape.heads, shape.key_heads, shape.key_heads]
        self.qkv = nn.Linear(hidden, sum(self.heads) * width, bias=not shape.experts)
        self.out = nn.Linear(hidden, hidden, bias=not shape.experts)
        self.ffn = Mixture(shape) if shape.experts else SwiGLU(shape)
        self.attn_norm, self.ffn_norm = nn.RMSNorm(hidden, 1e-6), nn.RMSNorm(hidden, 1e-6)
        values = self.qkv.weight[-shape.key_heads * width :]
        for weight in (values, self.out.weight):
            nn.init.xavier_normal_(weight, (8 * shape.layers) ** -0.25)
        angles = torch.arange(shape.length)[:, None] * 1e4 ** -(torch.arange(0, width, 2) / width)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def turn(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        halves = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return torch.cat([half.to(x.dtype) for half in halves], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (sum(self.heads), -1)).transpose(1, 2).split(self.heads, dim=1)
        branch = self.out(self.attend(self.turn(q), self.turn(k), v).transpose(1, 2).flatten(2))
        x = self.attn_norm(torch.add(branch, x, alpha=self.alpha))
        return self.ffn_norm(torch.add(self.ffn(x), x, alpha=self.alpha))


class Decoder(nn.Module):
    """The whole model, or one of two stages. `compiled` compiles one block, which all layers then share."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, compiled: bool, stage: int | None = None
    ) -> None:
        super().__init__()
        self.first, self.last, self.dtype = stage != 1, stage != 0, dtype
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, shape.hidden) / shape.hidden)
        self.positions = None
        if self.first and not shape.modern:
            self.positions = nn.Parameter(torch.randn(shape.length, shape.hidden) / shape.hidden)
        attend, count = fastest_attention(shape, dtype, device), shape.layers // (1 if stage is None else 2)
        kind = ModernBlock if shape.modern else Block
        self.blocks = nn.Sequential(*(kind(shape, attend) for _ in range(count)))
        for block in self.blocks if compiled else ():
            block.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            x = F.embedding(x, self.tokens) if self.first else x
            x = self.blocks(x if self.positions is None else x + self.positions)
            return F.linear(x, self.tokens) if self.last else x
