"""A DeepNorm decoder as a practised PyTorch user would write it."""

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.shape import VOCABULARY, Shape

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def fused_in_fp32(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return fused(q.float(), k.float(), v.float()).to(q.dtype)


def batched(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    hidden = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    return (q * q.shape[3] ** -0.5 @ k.mT + hidden).softmax(dim=-1) @ v


def fastest_attention(shape: Shape, dtype: torch.dtype, device: torch.device) -> Attend:
    if device.type == "cuda":
        return fused
    size = shape.batch, shape.heads, shape.length, shape.hidden // shape.heads
    q = torch.randn(size, dtype=dtype, requires_grad=True)

    def seconds(attend: Attend) -> float:
        return min(timeit.repeat(lambda: attend(q, q, q).sum().backward(), number=1, repeat=8))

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


class Decoder(nn.Module):
    """The whole model, or one of two stages. `compiled` compiles one block, which all layers then share."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, compiled: bool, stage: int | None = None
    ) -> None:
        super().__init__()
        self.first, self.last, self.dtype = stage != 1, stage != 0, dtype
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, shape.hidden) / shape.hidden)
        if self.first:
            self.positions = nn.Parameter(torch.randn(shape.length, shape.hidden) / shape.hidden)
        attend, count = fastest_attention(shape, dtype, device), shape.layers // (1 if stage is None else 2)
        self.blocks = nn.Sequential(*(Block(shape, attend) for _ in range(count)))
        for block in self.blocks if compiled else ():
            block.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            x = self.blocks(F.embedding(x, self.tokens) + self.positions if self.first else x)
            return F.linear(x, self.tokens) if self.last else x
