"""A deep Transformer stack from PyTorch's own layers and megadeep's drop-in modules."""

import torch
from fashion_mnist import IMAGE_SIDE
from torch import Tensor, nn

from megadeep.nn import DeepNorm, apply_beta
from megadeep.rules import RULES, Constants

HEADS = 2


class Layer(nn.Module):
    def __init__(self, width: int, alpha: float, rule: str, cross: bool) -> None:
        super().__init__()

        def attention() -> DeepNorm:
            return DeepNorm(nn.MultiheadAttention(width, HEADS, batch_first=True), width, alpha, rule)

        ffn = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.attention = attention()
        self.cross = attention() if cross else None
        self.ffn = DeepNorm(ffn, width, alpha, rule)

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor | None) -> Tensor:
        x, _ = self.attention(x, x, x, attn_mask=mask, need_weights=False)
        if self.cross is not None:
            x, _ = self.cross(x, memory, memory, need_weights=False)
        return self.ffn(x)


class Stack(nn.Module):
    """Learned positions, then the layers. With `cross`, each layer also attends to an encoder's output."""

    def __init__(
        self, layers: int, width: int, length: int, constants: Constants, rule: str, cross: bool = False
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.5 * torch.randn(length, width))
        self.layers = nn.ModuleList(Layer(width, constants.alpha, rule, cross) for _ in range(layers))
        self.final_norm = nn.LayerNorm(width) if RULES[rule].final_norm else nn.Identity()
        apply_beta(self, constants.beta)

    def forward(self, x: Tensor, memory: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        x = x + self.positions[: x.shape[1]]
        for layer in self.layers:
            x = layer(x, memory, mask)
        return self.final_norm(x)


class ImageEncoder(nn.Module):
    """From uint8 images [batch, 28, 28] to one vector per square patch, [batch, patches, width]."""

    def __init__(self, layers: int, width: int, patch: int, constants: Constants, rule: str) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, kernel_size=patch, stride=patch)
        self.stack = Stack(layers, width, (IMAGE_SIDE // patch) ** 2, constants, rule)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.unsqueeze(1) / 127.5 - 1
        return self.stack(self.embed(pixels).flatten(2).transpose(1, 2))
