"""A DeepNorm decoder as a practised PyTorch user would write it."""

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.shape import VOCABULARY, Shape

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


class ModernBlock(nn.Module):
    """deep-7b's: rotary positions, grouped queries, SwiGLU and RMSNorm."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, attend: Attend) -> None:
        super().__init__()
        hidden, width, self.attend = shape.hidden, shape.hidden // shape.heads, attend
        self.alpha, self.heads = (2 * shape.layers) ** 0.25, [shape.heads, shape.key_heads, shape.key_heads]
        self.qkv, self.out = nn.Linear(hidden, sum(self.heads) * width), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 2 * shape.ffn_hidden), nn.Linear(shape.ffn_hidden, hidden)
        self.attn_norm, self.ffn_norm = nn.RMSNorm(hidden, 1e-6), nn.RMSNorm(hidden, 1e-6)
        values = self.qkv.weight[-shape.key_heads * width :]
        for weight in (values, self.out.weight, self.up.weight, self.down.weight):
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
        up, gate = self.up(x).chunk(2, dim=-1)
        return self.ffn_norm(torch.add(self.down(F.silu(gate) * up), x, alpha=self.alpha))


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
